"""Work that many processes share, and that a rerun resumes."""
