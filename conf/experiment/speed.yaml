# @package _global_
# Pretraining on each backend, side by side, after the full gate.
hydra:
  sweeper:
    params:
      backend: naive,eager,compile
      stage: verify,pretrain
train:
  steps: 30
  eval_steps: 1
