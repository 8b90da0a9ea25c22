"""What every layer stands on: the modes of torch, the caches, and walking a graph."""
