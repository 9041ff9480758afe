"""Reports and runs as HTML and as text."""
