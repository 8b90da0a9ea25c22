"""Runs a program in whichever of torch's modes is active."""
