"""Shrinking and re-encoding images, with what must line up with them."""
