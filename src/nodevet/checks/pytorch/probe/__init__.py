"""The program that runs under the site's interpreter. It needs Python 3.9, PyTorch 2.0 and nothing else.

`loader` starts `coordinator`, which forks a `worker` for each device. Only the workers import PyTorch.
"""
