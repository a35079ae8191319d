"""OME-Zarr images: their metadata, their levels, and plates of them."""
