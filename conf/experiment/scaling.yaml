# @package _global_
# Model size, context and batch, each changed alone.
experiment: scaling
cells:
  gpu:
    all: stage=pretrain backend=eager,compile,triton,max train.steps=30 train.benchmark_seconds=10
    each:
      - model=14m,124m,314m train.tokens_per_step=16384
      - model=314m model.context=4096 train.tokens_per_step=16384
      - model=314m train.tokens_per_step=2048
  cpu:
    all: stage=pretrain backend=eager,compile,max train.steps=30 train.benchmark_seconds=10
    each:
      - model=tiny,14m train.tokens_per_step=2048
      - model=tiny model.context=2048 train.tokens_per_step=2048
      - model=tiny train.tokens_per_step=256
