# @package _global_
# The fewest cells that answer both questions: a short ladder, the uses of Mojo, the profile and the ceilings.
# Those that matter most come first, in case the time runs out.
experiment: verdict
cells:
  gpu:
    all: >-
      stage=pretrain model=314m memory_gib=14 train.tokens_per_step=16384 train.steps=30 train.benchmark_seconds=10
      sweep.max_minutes=20 sweep.silent_minutes=4
    each:
      - rung="1 plain PyTorch" backend=naive
      - backend=naive remedy_fp32=true
      - rung="2 bf16" backend=naive precision=bf16
      - rung="3 fused attention and AdamW" backend=eager
      - rung="4 Inductor and CUDA graphs" backend=compile sweep.cold_start=true
      - rung="5 Triton kernels" backend=triton sweep.cold_start=true
      - rung="6 FP8" backend=triton precision=fp8
      - backend=max
      - backend=triton backend.attention=mojo
      - backend=max precision=fp8
      - backend=max backend.matmul=mojo
      - backend=naive variant=again # shows the machine's drift
      - stage=profile backend=compile
      - stage=kernels backend=eager kernels.rows=4 kernels.seconds=0.3
  cpu:
    all: stage=pretrain model=14m train.tokens_per_step=2048 train.steps=40 train.benchmark_seconds=20
    each:
      - rung="1 plain PyTorch" backend=naive
      - rung="2 fused attention and AdamW" backend=eager
      - rung="3 Inductor" backend=compile sweep.cold_start=true
      - backend=eager backend.attention=mojo
      - backend=max
      - backend=naive variant=again # shows the machine's drift
      - stage=profile backend=compile
      - stage=kernels backend=eager
