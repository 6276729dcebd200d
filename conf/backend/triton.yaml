name: triton
attention: auto # triton, flash, cudnn, efficient or mojo
matmul: auto # triton or vendor
capture: null # CUDA graphs; unset: where they pass their probe
int8: false # weights, for decoding
stream_bits: null # 16 or 32, for the residual stream in training; unset: 16 in bf16 and FP8
moment_bits: null # the same for the optimiser's moments
recompute: null # norms and activations, in the backward pass; unset: where memory is short
