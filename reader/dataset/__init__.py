"""Stored datasets, their views and their blocks. Nothing here imports torch."""
