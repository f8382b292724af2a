"""Running a function over a dataset, and storing its results as columns and fields."""
