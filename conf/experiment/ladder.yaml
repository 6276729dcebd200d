# @package _global_
# From naive to the fastest, one change at a time.
experiment: ladder
cells:
  gpu:
    # A card slows down once it is at its power limit, which takes a few seconds.
    all: stage=pretrain model=314m train.tokens_per_step=16384 train.steps=120 train.benchmark_seconds=15
    each:
      - rung="1 plain PyTorch" backend=naive
      - backend=naive remedy_fp32=true
      - rung="2 TF32" backend=naive precision=tf32
      - rung="3 bf16" backend=naive precision=bf16
      - rung="4 fused attention" backend=eager backend.fused_optimizer=false
      - rung="5 fused AdamW" backend=eager
      - rung="6 Inductor" backend=compile backend.capture=false
      - rung="7 CUDA graphs" backend=compile sweep.cold_start=true
      - rung="8 Triton kernels" backend=triton sweep.cold_start=true
      - rung="9 FP8" backend=triton precision=fp8 sweep.cold_start=true
      # Beside the ladder: attention alone in Mojo, and the whole model in MAX.
      - backend=compile,triton backend.attention=mojo
      - backend=triton precision=fp8 backend.attention=mojo
      - backend=max precision=bf16,fp8
      # Stock PyTorch's FP8 joins with `python -m tenfold.experiments.benchmarks.peer 314m precision=fp8 comparison=NAME`.
      - backend=naive variant=again # shows the machine's drift
  cpu:
    all: stage=pretrain model=14m train.tokens_per_step=2048 train.steps=40 train.benchmark_seconds=20
    each:
      - rung="1 plain PyTorch" backend=naive
      - rung="2 fused attention" backend=eager backend.fused_optimizer=false
      - rung="3 fused AdamW" backend=eager
      - rung="4 Inductor" backend=compile sweep.cold_start=true
      - backend=naive variant=again # shows the machine's drift
