"""Non-maximum suppression (NMS): its methods, their configuration, and merging tiles."""
