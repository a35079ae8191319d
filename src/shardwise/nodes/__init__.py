"""The documents of arrays and groups in a store."""
