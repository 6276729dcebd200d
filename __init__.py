"""Train and run a language model on interchangeable backends, and measure which is worth using."""

from tenfold import compat

__version__ = "0.1.0"

compat.install()
