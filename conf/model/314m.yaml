# GPT-2 blocks with an untied head: 314,415,104 parameters.
name: 314m
layers: 20
width: 1024
heads: 16
context: 1024
vocab_size: 30000
