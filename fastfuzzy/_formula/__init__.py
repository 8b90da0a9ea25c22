"""Whole formulas: their nodes, and the programs that they are lowered to."""
