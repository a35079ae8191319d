"""Folders in which each file has a place: a well, a field, a time, a channel and a depth."""
