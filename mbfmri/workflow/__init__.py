"""The stages of an analysis, their cache and their workers."""
