"""Whole datasets: converting, packing and verifying them."""
