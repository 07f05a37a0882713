"""Worker processes: start-up, deadlines, restarts and blame."""
