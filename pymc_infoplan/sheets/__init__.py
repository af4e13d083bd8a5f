"""Run sheets: CSV and Excel files that people fill in."""
