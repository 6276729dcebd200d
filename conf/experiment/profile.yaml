# @package _global_
# Where a training step's time goes.
experiment: profile
cells:
  gpu:
    all: stage=profile model=314m train.tokens_per_step=16384
    each:
      - backend=naive,eager,compile,triton,max
      - backend=naive precision=bf16
      - backend=triton,max precision=fp8
  cpu:
    all: stage=profile model=14m train.tokens_per_step=2048
    each:
      - backend=naive,eager,compile
