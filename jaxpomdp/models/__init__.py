"""The tabular model, the built-in problems, and models made from other models."""
