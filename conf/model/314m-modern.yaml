# The recipe's model: the size of 314m with newer blocks, and 313,142,784 parameters.
name: 314m-modern
layers: 20
width: 1024
heads: 16
context: 1024
vocab_size: 30000
positions: rotary
norm: rmsnorm
mlp: relu2
qk_norm: true
bias: false
zero_init: true
