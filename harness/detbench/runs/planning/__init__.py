"""Turn a request into planned rows, with every check that can come before the work."""
