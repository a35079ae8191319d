"""Whatever `convert` can read, as a `Dataset`."""
