"""Run files, and their comparison."""
