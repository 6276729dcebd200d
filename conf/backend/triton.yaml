name: triton
attention: auto # triton, flash, cudnn, efficient or mojo
matmul: auto # triton or vendor
capture: null # CUDA graphs; unset: where they pass their probe
int8: false # weights, for decoding
stream_bits: 32 # or 16: the residual stream in training
moment_bits: 32 # or 16: the optimiser's moments
recompute: null # norms and activations, in the backward pass; unset: where memory is short
