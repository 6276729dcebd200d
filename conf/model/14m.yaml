# For measuring on a CPU: a step takes seconds.
name: 14m
layers: 4
width: 384
heads: 6
context: 1024
vocab_size: 8192
