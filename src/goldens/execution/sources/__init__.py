"""Where cases come from: Python suites, running programs and OpInfo."""
