"""Planning an epoch from the index: pure NumPy, without any I/O."""
