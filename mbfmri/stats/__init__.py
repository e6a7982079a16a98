"""Linear models, noise, permutation, clusters, random fields and robust regression, on arrays."""
