"""Data that is already in Python."""
