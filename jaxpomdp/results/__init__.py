"""What sweeps give, as plain data."""
