"""Build statistics, and keep them current."""
