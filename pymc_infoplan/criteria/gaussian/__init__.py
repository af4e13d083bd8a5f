"""The Gaussian approximation of a criterion, and its corrections."""
