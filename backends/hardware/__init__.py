"""The device: its memory, precisions, sensors and CUDA graphs, and what was timed on it."""
