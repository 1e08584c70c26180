"""A function per command. Keywords are named as the flags are."""
