# @package _global_
# Whether FP8 costs validation loss over a long run. The two bf16 seeds show how large a difference is noise.
experiment: fp8-safety
cells:
  gpu:
    # 31M parameters, and 159M tokens: 5.05 for each. Prepare at least 40M tokens, with data.vocab_size=12288.
    all: >-
      stage=pretrain recipe=fast model.layers=6 model.width=512 model.vocab_size=12288
      train.tokens_per_step=32768 train.steps=4850 train.eval_every=1000 train.eval_steps=32 train.save=false
    each:
      - backend=triton precision=bf16 seed=0,1
      - backend=triton,max precision=fp8
  cpu: # FP8 trains only on a GPU. This checks the same settings in Triton's interpreter.
    all: stage=verify backend=triton precision=fp8 model=tiny model.layers=1 model.context=32
    each:
      - backend.all_fp8=false,true
