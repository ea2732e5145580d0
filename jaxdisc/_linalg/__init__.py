"""The design matrix, factorisations, preconditioners and accurate sums."""
