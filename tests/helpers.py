"""Small models, and answers to them that owe nothing to the library."""

import warnings

import numpy as np
import pymc as pm
import xarray as xr
from pytensor.compile import Mode
from scipy import special

import pymc_infoplan as ip
from pymc_infoplan.core.compat import as_result
from pymc_infoplan.model.graph.evaluate import python_only
from pymc_infoplan.model.graph.latents import Latents
from pymc_infoplan.planner import study_of
from pymc_infoplan.study.changes.tell import checked_run


def planner(model, actions, **options):
    return ip.Planner(model, actions, **{"random_seed": 1, "progressbar": False, **options})


def fit(coords=None, dims=None, **draws):
    """An idata that holds exactly these draws, each (4 * n, ...)."""
    variables = {}
    for name, values in draws.items():
        extra = (dims or {}).get(name, [f"{name}_dim_{i}" for i in range(values.ndim - 1)])
        variables[name] = (("chain", "draw", *extra), values.reshape(4, -1, *values.shape[1:]))
    return as_result({"posterior": xr.Dataset(variables, coords)})


def rough_planner(model, actions, **options):
    """A planner whose few particles are arbitrary, for comparing densities without sampling."""

    def sampler(draws, chains, model, **_):
        latents, rng = Latents(model), np.random.default_rng(0)
        points = latents.initial + 0.3 * rng.normal(size=(chains * draws, len(latents.initial)))
        return fit(**latents.evaluate(points, list(latents.columns)))

    with warnings.catch_warnings(action="ignore", category=ip.InfoplanWarning):
        return planner(model, actions, sampler=sampler, draws=8, chains=4, **options)


def run_density(planner, action, outcome):
    """The log density of one run at each draw of `planner.posterior`."""
    problem = study_of(planner).problem
    points = problem.latents.unconstrain({x: draws(planner, x) for x in problem.latents.columns})
    return problem.log_likelihood(points, [checked_run(problem.schema, action, outcome, None)], ())


def draws(planner, name):
    values = planner.posterior(name).to_numpy()
    return values.reshape(-1, *values.shape[2:])


def linear_model(covariance, noise=1.0):
    """y ~ Normal(x . theta, noise), with no rows yet."""
    size = len(covariance)
    with pm.Model() as model:
        x = pm.Data("x", np.zeros((0, size)))
        theta = pm.MvNormal("theta", np.zeros(size), covariance)
        pm.Normal("y", x @ theta, noise, observed=np.zeros(0))
    return model


def line_model(noise=1.0):
    """y ~ Normal(a + b x, noise) with standard Normal a and b, and no rows yet."""
    with pm.Model() as model:
        x = pm.Data("x", np.zeros(0))
        pm.Normal("y", pm.Normal("a") + pm.Normal("b") * x, noise, observed=np.zeros(0))
    return model


def conjugate(covariance, x, y, noise=1.0):
    """The posterior mean and covariance of a linear model with a zero prior mean."""
    posterior = np.linalg.inv(np.linalg.inv(covariance) + x.T @ x / noise**2)
    return posterior @ x.T @ y / noise**2, posterior


def linear_mi(covariance, x, noise=1.0):
    """The information in each row of x, alone."""
    return 0.5 * np.log1p(np.einsum("ad,de,ae->a", x, covariance, x) / noise**2)


def normal_nodes(count=201):
    """Nodes and weights for a standard Normal."""
    nodes = np.linspace(-6, 6, count)
    return nodes, special.softmax(-0.5 * nodes**2)


def table_mi(probabilities, weights):
    """The information in a table (outcome, latent) of probabilities, or densities times steps."""
    marginal = probabilities @ weights
    return special.entr(marginal).sum() - special.entr(probabilities).sum(axis=0) @ weights


def assert_scores(plan, expected, slack=0.01):
    """Every score is within its Monte Carlo error, which is itself small."""
    scores = plan.scores
    assert scores["se"].max() < 0.06
    gap = np.abs(scores["mi"].to_numpy() - expected) - 4 * scores["se"].to_numpy()
    assert gap.max() < slack, f"got {scores['mi'].to_numpy()}, expected {expected}"


@python_only()
def told_logp(study, **point):
    """PyMC's own log density of the told runs, in the model that `to_model` returns."""
    model = study.to_model()
    told = [rv for rv in model.observed_RVs if "_told" in rv.name]
    function = model.compile_fn(
        model.logp(told),
        inputs=model.value_vars,
        mode=Mode("py", "merge"),
        on_unused_input="ignore",
    )
    return function({**model.initial_point(), **point})
