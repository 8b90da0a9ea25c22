"""The back ends: plain computations on settled layouts, with no autograd Functions inside."""
