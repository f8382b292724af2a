"""TensorFlow's record files."""
