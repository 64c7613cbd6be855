apiVersion: v2
name: nodevet
description: One health verdict for each node of a GPU or HPC cluster
type: application
version: 0.2.0
appVersion: "0.2.0"
