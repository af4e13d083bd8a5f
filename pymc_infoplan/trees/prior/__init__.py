"""A model's prior as a transform of the unit cube, which the trees partition."""
