"""Cells and sweeps: one stage on one backend, and several of those side by side."""
