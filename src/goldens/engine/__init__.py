"""What the commands share: options, planning, sessions with workers, sharding, and updates of a baseline."""
