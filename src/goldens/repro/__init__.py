"""Folders that show one case's verdict with torch and NumPy alone, for a bug report."""
