"""Other tools' exports: find out what card each needs."""
