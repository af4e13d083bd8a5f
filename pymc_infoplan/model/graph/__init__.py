"""A model's PyTensor graph as functions of arrays of particles."""
