"""The inputs and the list of features that ``features.py`` times."""
