"""Simulated BIDS studies with known truth."""
