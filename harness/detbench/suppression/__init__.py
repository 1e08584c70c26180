"""Non-maximum suppression and its variants."""
