"""Cases, hashes, goldens, policies and results as plain data."""
