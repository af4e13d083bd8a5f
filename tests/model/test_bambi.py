"""The code in docs/bambi.md, against Bambi's own predictions."""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from scipy import special, stats

import pymc_infoplan as ip
from tests.helpers import assert_scores, planner, table_mi

bmb = pytest.importorskip("bambi")

PAGE = Path(__file__).parents[2] / "docs" / "bambi.md"
RECIPE, EXAMPLE = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)


def run(*blocks):
    names = {}
    exec("\n".join(blocks), names)
    return SimpleNamespace(**names)


def predicted(model, idata, rows):
    """Bambi's mean for each row and draw."""
    result = model.predict(idata, data=rows, inplace=False)
    return result.posterior[model.family.likelihood.parent].values.reshape(-1, len(rows)).T


def test_the_example_scores_and_updates_as_bambi_predicts():
    page = run(RECIPE, EXAMPLE)
    means, sigma = predicted(page.model, page.idata, page.rows), page.idata.posterior["sigma"]
    sigma, grid = sigma.values.ravel(), np.arange(-10, 25, 0.1)[:, None]
    weights = np.full(len(sigma), 1 / len(sigma))
    tables = [0.1 * stats.norm.pdf(grid, mean, sigma) for mean in means]
    assert_scores(page.plan, [table_mi(table, weights) for table in tables])
    density = stats.norm.pdf(12.9, means[page.plan.label], sigma).mean()
    assert page.planner.log_evidence == pytest.approx(np.log(density), abs=0.05)

    with pytest.raises(ip.InfoplanError, match="log density is not this model"):
        planner(
            page.model.backend.model,
            page.design(page.model, page.rows),
            likelihood=lambda m, x: pm.Normal.dist(page.predictor(page.model, m, x), m["sigma"]),
            idata=page.idata,
        )


def table(count, seed):
    rng = np.random.default_rng(seed)
    columns = {
        "u": rng.normal(2, 1, count),
        "kind": rng.choice(["r", "p", "q"], count),
        "site": rng.choice(["d", "b", "a", "c"], count),
        "hours": rng.uniform(1, 3, count),
        "y": rng.integers(0, 2, count),
    }
    return pd.DataFrame(columns, index=100 + np.arange(count))


def made_up_fit(model):
    """Arbitrary draws, passed through what Bambi does to its sampler's result."""
    rng, inner = np.random.default_rng(0), model.backend.model
    shapes, variables = inner.eval_rv_shapes(), {}
    for rv in inner.free_RVs:
        dims = inner.named_vars_to_dims.get(rv.name, ())
        values = rng.normal(0, 0.25, (4, 100, *shapes[rv.name]))
        variables[rv.name] = (
            ("chain", "draw", *dims),
            np.exp(values) if "sigma" in rv.name else values,
        )
    coords = {name: list(labels) for name, labels in inner.coords.items() if name != "__obs__"}
    posterior = xr.Dataset(variables, {"chain": range(4), "draw": range(100), **coords})
    for name in [name.removesuffix("_offset") for name in variables if name.endswith("_offset")]:
        posterior[name] = posterior[f"{name}_offset"] * posterior[f"{name}_sigma"]
    return model.backend._clean_results(
        xr.DataTree.from_dict({"posterior": posterior}), False, False
    )


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ u * kind + (u | site)", {"family": "bernoulli"}),
        ("y ~ 0 + kind + scale(u) + (kind | site)", {"family": "bernoulli"}),
        ("y ~ u + (1 | site)", {"family": "bernoulli", "center_predictors": False}),
        ("y ~ offset(log(hours)) + poly(u, 2)", {"family": "poisson"}),
    ],
)
def test_the_recipe_gives_bambis_predictions(formula, options, monkeypatch):
    # The draws are no posterior, so a search for modes would move them.
    monkeypatch.setattr("pymc_infoplan.model.problem.searchable", lambda *size: False)
    page, rows = run(RECIPE), table(6, 1)
    model = bmb.Model(formula, table(60, 0), **options)
    model.build()
    idata, counts = made_up_fit(model), options["family"] == "poisson"

    def likelihood(m, x):
        eta = page.predictor(model, m, x)
        return pm.Poisson.dist(pt.exp(eta)) if counts else pm.Bernoulli.dist(logit_p=eta)

    study = planner(
        model.backend.model,
        page.design(model, rows),
        likelihood=likelihood,
        idata=page.as_sampled(model, idata),
        draws=100,
        resample_below=0.0,
    )
    means, law = predicted(model, idata, rows), stats.poisson if counts else stats.bernoulli
    tables = [law.pmf(np.arange(40)[:, None], mean) for mean in means]
    plan = study.ask()
    assert_scores(plan, [table_mi(x, np.full(400, 1 / 400)) for x in tables], slack=0.002)
    assert plan.label in rows.index

    study.tell(page.design(model, rows).assign(y=rows["y"]))
    logp = law.logpmf(rows["y"].to_numpy()[:, None], means).sum(axis=0)
    assert study.log_evidence == pytest.approx(special.logsumexp(logp, b=1 / 400), abs=1e-6)


@pytest.mark.parametrize("column", ["kind", "site"])
def test_the_recipe_refuses_a_new_level(column):
    model = bmb.Model("y ~ kind + (1 | site)", table(60, 0))
    with pytest.raises(ValueError, match="new"):
        run(RECIPE).design(model, table(2, 1).assign(**{column: "new"}))
