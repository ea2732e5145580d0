"""Measuring planes on many rows: scores, reductions, selection and the ROC curve."""
