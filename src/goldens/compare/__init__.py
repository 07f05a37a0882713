"""Every judge. Nothing here imports torch."""
