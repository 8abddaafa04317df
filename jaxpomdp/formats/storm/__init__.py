"""PRISM and DRN files, which Storm builds for us."""
