"""The user's files: finding a model, reading text, scratch files, and what may be overwritten."""
