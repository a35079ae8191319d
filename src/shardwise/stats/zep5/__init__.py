"""NASA's accumulation groups (ZEP 5)."""
