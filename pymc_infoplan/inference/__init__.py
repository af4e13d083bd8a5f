"""The posterior given the runs so far, and the checks on it."""
