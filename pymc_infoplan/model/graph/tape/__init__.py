"""Log densities as lists of scalar instructions, which one compiled kernel runs."""
