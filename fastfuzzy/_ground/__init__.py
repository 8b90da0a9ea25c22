"""Predicates: which tuples the rules need of each, and its model's one call on them."""
