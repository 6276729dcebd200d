"""The trainer, evaluator and decoder on PyTorch's kernels, which `naive`, `eager`, `compile` and `triton` build on."""
