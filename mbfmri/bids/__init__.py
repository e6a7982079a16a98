"""Finding the runs, sidecars and confounds of a BIDS study."""
