"""Traced programs become MAX graphs, and those become files."""
