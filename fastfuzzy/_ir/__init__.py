"""Programs: the one form that every operator, formula and gradient takes."""
