"""The density and the predictive distribution of outcomes, and the checks on them."""
