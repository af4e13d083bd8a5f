"""Simulated studies, which reach a planner by its public members, `study_of` and `with_study`."""
