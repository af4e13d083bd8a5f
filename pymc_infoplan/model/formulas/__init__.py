"""A Bambi model as a PyMC model whose inputs are the columns of its data frame."""
