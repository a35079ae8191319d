"""What Zarr says: pure, frozen, and free of I/O."""
