"""The mutual information between two outcomes."""
