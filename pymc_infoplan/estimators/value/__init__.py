"""Estimators of the expected value of sample information (Raiffa and Schlaifer 1961)."""
