"""The study file, and the inputs that it names."""
