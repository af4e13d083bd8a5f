"""Models that use `pymc.dims`, written with plain tensors."""
