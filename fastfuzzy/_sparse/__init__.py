"""Sparse domains: their tuples, and the programs that run on them."""
