# ray start --head --autoscaling-config=ray-cluster.yaml
cluster_name: training  # the pool: each host runs `nodevet ray worker --pool training -- --address=HEAD:6379`
max_workers: 64
idle_timeout_minutes: 5

provider:
  type: external
  module: nodevet.schedulers.ray.provider.NodevetProvider
  disable_node_updaters: true
  nodevet:
    endpoint: /run/nodevet/hub.sock  # or NAME:PORT, with ca and an operator's token_file
    join_within: 5m

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config: {}
    max_workers: 0
  worker:
    resources: {CPU: 96, GPU: 8}
    node_config: {hosts: "gpu[001-064]"}  # leave out `hosts` for the whole pool
    min_workers: 0
    max_workers: 64

# Ray asks for these, though nothing is done over SSH.
auth: {}
file_mounts: {}
cluster_synced_files: []
initialization_commands: []
setup_commands: []
head_setup_commands: []
worker_setup_commands: []
head_start_ray_commands: []
worker_start_ray_commands: []
