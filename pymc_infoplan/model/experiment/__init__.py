"""The graph of one new experiment, from each way in which a model can describe it."""
