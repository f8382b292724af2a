"""Reading datasets: by row or key, or as a planned stream."""
