"""Golden stores and bundles on disk."""
