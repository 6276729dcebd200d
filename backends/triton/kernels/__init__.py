"""Triton kernels, each with a function that launches it on tensors. They use nothing that only one maker has."""
