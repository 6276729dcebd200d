# @package _global_
# GEMM and attention in PyTorch, Triton, MAX and Mojo, by size and precision.
experiment: kernels
cells:
  gpu:
    all: stage=kernels model=314m
    each:
      - backend=triton precision=fp32,fp16,bf16
      - backend=max precision=fp32,bf16
  cpu:
    all: stage=kernels
    each:
      - backend=max model=314m
      # Few CPUs have units for fp16, so these sizes are small.
      - backend=eager model=tiny precision=fp16
