"""Stored files: their container, their versions and the migrations between those."""
