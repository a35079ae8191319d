"""Folders, on a local disk or a file server."""
