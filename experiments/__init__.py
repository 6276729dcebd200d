"""Measuring: the correctness gate, records, sweeps and the tables made from them."""
