"""Kernels for NVIDIA GPUs. Only `programs` imports Triton, and only `runtime` and `driver` call CUDA."""
