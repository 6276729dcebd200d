name: triton
attention: auto # triton, flash, cudnn or efficient
matmul: auto # triton or vendor
capture: true # device graphs
int8: false # weights, for decoding
