# Trains in seconds on a CPU.
name: tiny
layers: 2
width: 128
heads: 4
context: 256
vocab_size: 512
