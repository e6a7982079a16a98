"""Checks on a model-based result: the model, its parameters, the order of modulators, and scaling."""
