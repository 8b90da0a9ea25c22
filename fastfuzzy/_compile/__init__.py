"""From a node to a routine: the list of instructions that computes it, for any sizes."""
