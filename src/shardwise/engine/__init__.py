"""Plan, then move bytes: reading and committing shards, and jobs made of those steps."""
