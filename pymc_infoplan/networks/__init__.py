"""Experimental design for causal gene networks: which gene to knock out next.

The model is a linear Gaussian Bayesian network, as in Zheng, Pacheco and Fisher (2018), Sec. 5.2:

    graph ~ uniform over the allowed directed acyclic graphs
    level[child] ~ Normal(intercept + sum(weight * level[parent]), sigma)

A graph on G genes is G integers, the parents of each gene as a bitmask, and a matrix (N, G) of
them is a population of particles. Intercepts, weights and noise are integrated out (`scores`).
"""
