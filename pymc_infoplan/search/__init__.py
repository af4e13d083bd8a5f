"""Searches for the best run, batch or sequence. They know no criterion and no back end."""
