"""Changing a published dataset. This layer both reads and writes."""
