"""Sequential Monte Carlo: weighted particles, tempering and rejuvenation. Arrays only."""
