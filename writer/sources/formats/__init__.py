"""The source formats, in a folder for each family."""
