"""Candidate actions, the constraints on them, and the search for the best."""
