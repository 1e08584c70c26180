"""The processes that load a detector and time it, on this machine or a cluster."""
