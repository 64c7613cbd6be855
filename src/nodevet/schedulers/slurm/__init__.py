"""Slurm: drains and resumes to match the verdict, and the hooks. The hooks load this file, so it imports nothing."""
