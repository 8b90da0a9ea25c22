"""Whole formulas: api, batching -> evaluate -> planner -> (streaming, contraction, unfused) -> tree."""
