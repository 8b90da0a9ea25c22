"""Connectives that are written as functions, and traced into ops."""
