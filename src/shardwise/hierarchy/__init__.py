"""Walk a Zarr hierarchy, and take it as a source."""
