"""Save a study as one NetCDF file, and load it."""
