"""What xarray's objects hold, as Zarr stores it."""
