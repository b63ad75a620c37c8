"""A command's ties to whoever started it: standard output and error, progress, and signals."""
