"""Under `rowwise=True`, the repeated rows of one batch are computed once."""
