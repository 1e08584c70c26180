"""Results as people read them: the terminal, Markdown, CSV and the page."""
