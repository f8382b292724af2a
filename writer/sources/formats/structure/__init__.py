"""Images of tables, with their rows, columns and cells."""
