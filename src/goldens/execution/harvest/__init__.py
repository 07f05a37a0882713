"""Finding cases in a running program, and in PyTorch's own samples."""
