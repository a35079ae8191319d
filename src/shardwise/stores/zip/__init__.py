"""ZIP files, which are read in place."""
