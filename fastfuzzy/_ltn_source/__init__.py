"""LTNtorch as it is installed: where it is, whether it was edited, and what is swapped in it."""
