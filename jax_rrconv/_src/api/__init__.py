"""The public functions, by subject."""
