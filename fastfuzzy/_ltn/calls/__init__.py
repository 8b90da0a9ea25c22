"""Under `rowwise=True`, the calls of a model are put off, reused and merged."""
