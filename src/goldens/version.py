"""The version of this release of goldens."""

__version__ = "1.2.0"
