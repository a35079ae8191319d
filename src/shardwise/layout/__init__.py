"""Choose chunks and shards from how an array will be read and written."""
