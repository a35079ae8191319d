"""Answer queries from statistics."""
