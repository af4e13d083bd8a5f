"""The first particles: from the prior, a sampler or an existing fit."""
