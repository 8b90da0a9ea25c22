"""Theories: rules as text, bound to symbols, and compiled once."""
