"""One participant's GLM: BOLD runs and designs to contrast maps."""
