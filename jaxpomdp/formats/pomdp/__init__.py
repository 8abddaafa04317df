"""Cassandra's .POMDP text format."""
