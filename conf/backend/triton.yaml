name: triton
attention: auto # triton, flash, cudnn or efficient
matmul: auto # triton or vendor
capture: null # CUDA graphs; unset: where they pass their probe
int8: false # weights, for decoding
