"""One module for each command. None imports another: what they share is in engine/."""
