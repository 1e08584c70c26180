"""What can be learnt from matches beyond AP."""
