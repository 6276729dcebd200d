# @package _global_
# Reaches a loss in fewer tokens than 314m with AdamW. docs/recipe.md explains it.
defaults:
  - override /model: 314m-modern
optimizer:
  matrices: muon
train:
  decay: wsd
  final_lr_fraction: 0.0
