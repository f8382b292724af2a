"""What the commands do with a stored dataset: export, verify and forecast."""
