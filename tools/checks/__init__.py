"""Programs that look for faults, with more time or more data than a test has."""
