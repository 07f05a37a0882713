"""Case files: reading, writing and selecting cases."""
