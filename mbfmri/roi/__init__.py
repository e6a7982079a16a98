"""Estimates from regions, and robust regression on them."""
