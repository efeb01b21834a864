"""The estimate of every term of the model for one scan, in NumPy."""
