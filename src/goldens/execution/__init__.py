"""Everything that touches torch. Only worker processes import this package."""
