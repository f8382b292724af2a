"""Other writers' tars, and our own datasets."""
