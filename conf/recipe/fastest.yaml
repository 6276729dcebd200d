# @package _global_
# recipe=fast with shortcuts from the tokens to the blocks. It exports only to ONNX. docs/choosing-a-model.md explains it.
defaults:
  - override /model: 314m-shortcuts
heads_of: 128 # a new model gets as many heads of this size as its width holds, unless the user chooses
optimizer:
  matrices: muon
  beta2: 0.995 # Averaging the second moment over more steps lowered the loss.
  weight_decay: 0.05
train:
  decay: wsd
  final_lr_fraction: 0.0
