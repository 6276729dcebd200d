# @package _global_
# Every stage on every backend.
experiment: matrix
cells:
  gpu:
    all: model=314m train.steps=20 train.eval_steps=1 sft.scored_examples=8 infer.max_new_tokens=256 infer.stop_at_end=false
    each:
      - backend=naive,eager,compile,triton,max,onnx stage=prepare,sft,infer,export
      - backend=naive,eager,compile,triton,max,onnx stage=pretrain train.tokens_per_step=4096
  cpu:
    all: model=14m train.steps=10 train.eval_steps=1 sft.scored_examples=2 infer.max_new_tokens=256 infer.stop_at_end=false
    each:
      - backend=naive,eager,compile,triton,max,onnx stage=prepare,sft,infer,export
      - backend=naive,eager,compile,triton,max,onnx stage=pretrain train.tokens_per_step=1024
