"""Checks on what users pass in and have installed, made before anything is compiled."""
