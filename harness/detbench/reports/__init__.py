"""Turn results into what people read: terminal output, Markdown, CSV files and report.html."""
