"""The sizes past which input is refused. docs/storage.md lists them for users."""

KEY_BYTES = 4096
SAMPLE_BYTES = 16 << 30  # Also the most that a block may expand to.
