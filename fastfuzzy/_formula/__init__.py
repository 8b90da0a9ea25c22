"""Whole formulas: api -> evaluate -> planner -> (streaming, contraction, unfused) -> tree."""
