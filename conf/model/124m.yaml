# GPT-2 small.
name: 124m
layers: 12
width: 768
heads: 12
context: 1024
vocab_size: 50257
tied_embeddings: true
