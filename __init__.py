"""Train and run a language model on interchangeable backends, and measure which is worth using."""

__version__ = "0.1.0"
