"""Estimators of the expected information gain (EIG) of an experiment, with their standard errors.

The EIG of an action is the mutual information between the latent variables x and its outcome y,

    EIG = E[log p(y | x) - log p(y)] = E_y[KL(p(x | y) || p(x))]

in nats (Lindley 1956). Here p(x) is a set of weighted particles, and p(y | x) is a `Predictive`.
An `Estimator`, `pooled` or `nested`, turns the two into an `Estimate`. Shapes use

    A actions    N or n particles    S outcomes for each action    Y numbers in an outcome
"""
