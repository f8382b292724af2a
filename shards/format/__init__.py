"""The stored format, as docs/format.md specifies it."""
