"""Dtypes, digests and portable input generation, on NumPy alone."""
