"""Tiles and crops of images that are larger than memory."""
