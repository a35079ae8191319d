"""Random crops of large images, to train on."""
