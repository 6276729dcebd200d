name: triton
attention: auto # triton, flash, cudnn, efficient or mojo
matmul: auto # triton or vendor
capture: null # CUDA graphs; unset: where they pass their probe
int8: false # weights, for decoding
stream_bits: 32 # or 16: the residual stream in training
moment_bits: 32 # or 16: the optimiser's moments
recompute: null # norms and activations, in the backward pass; unset: where memory is short
all_fp8: true # in FP8: the head and the layer after attention too
fused_mlp: auto # the activation in the matmuls' epilogues: always, never, or auto for where that is faster
