"""Decisions that depend on sizes and strides: the strategy, and the order of the axes."""
