"""One self-contained page that shows a compiled model."""
