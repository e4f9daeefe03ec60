"""The code that runs in child processes. Only here does the tuner import torch and the kernels."""
