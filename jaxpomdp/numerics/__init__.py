"""Arithmetic in the forms that stay accurate in float32, and that XLA compiles well."""
