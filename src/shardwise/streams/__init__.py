"""Data that grows: frames from a camera, and steps that are appended to a dataset."""
