"""Events and modulators to a design matrix."""
