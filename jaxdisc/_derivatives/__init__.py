"""Derivatives of an optimum, through its optimality conditions."""
