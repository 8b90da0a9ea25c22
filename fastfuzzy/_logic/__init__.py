"""Formulas apart from their tensors, and what each connective and aggregator means in ops."""
