"""Numerical methods, one a file. Each takes one problem, on clean arrays."""
