"""Bambi models, against Bambi's own predictions."""

import inspect

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats

import pymc_infoplan as ip
from tests.helpers import assert_scores, draws, planner, rough_planner, run_density, table_mi
from tests.test_manual import ROOT, run_page

bmb = pytest.importorskip("bambi")

RNG = np.random.default_rng(0)
N = 36
DATA = pd.DataFrame(
    {
        "x": RNG.uniform(1, 9, N),
        "w": RNG.integers(1, 20, N),
        "diet": np.resize(["lean", "fat", "mixed"], N),
        "site": np.repeat(["west", "east", "north", "south"], N // 4),
        "subject": RNG.permutation(np.resize([3, 1, 2, 7], N)),
        "trials": RNG.integers(5, 9, N),
        "hits": RNG.integers(0, 5, N),
        "choice": RNG.choice(["bus", "car", "foot"], N),
        "stars": pd.Categorical(RNG.permutation(np.resize([1, 2, 3], N)), ordered=True),
        "status": np.resize(["none", "right"], N),
        "open": "none",
        "y": RNG.normal(size=N),
    }
)
NEW = DATA.iloc[[0, 13, 20, 34]].assign(x=[1.05, 3.3, 9.5, 6.1], w=[2.5, 7, 18, 11])
BUILDS_HSGP = "drop_first" in inspect.signature(pm.gp.HSGP).parameters


def ranked(x):
    return x.rank()


def normal(p):
    return stats.norm.logpdf(2, p["mu"], p["sigma"])


def binomial(p):
    return stats.binom.logpmf(2, NEW.trials, p["p"])


def second(p):
    return np.log(p["p"][..., 1])


FORMULAS = {
    "y ~ scale(x) * diet + np.log(w) + I(x > 4) + C(subject) + offset(center(w))": (2, normal),
    "y ~ 0 + diet:site + poly(w, 3) + bs(x, df=6) + I(x * 2):w; sigma ~ w": (2, normal),
    "y ~ x + (x + diet | site) + (1 | subject) + (1 | diet:site)": (2, normal),
    "y ~ hsgp(x, m=6, c=1.5) + hsgp(w, by=diet, m=4, c=2.5); sigma ~ hsgp(x, w, m=2, c=2)": (
        2,
        normal,
    ),
    "p(hits, trials) ~ x": (2, binomial, "binomial"),
    "choice ~ x + diet": ("car", second, "categorical"),
    "stars ~ x + diet": (2, second, "cumulative"),
}


@pytest.mark.parametrize("formula", FORMULAS)
def test_new_rows_have_the_density_that_bambi_predicts(formula):
    if "hsgp" in formula and not BUILDS_HSGP:
        pytest.skip("Bambi passes HSGP an argument that this PyMC lacks")
    outcome, density, *family = FORMULAS[formula]
    model = bmb.Model(bmb.Formula(*formula.split("; ")), DATA, *family)
    study = rough_planner(model, NEW)
    assert not model.built
    model.build()
    theirs = model.predict(study.to_arviz(), data=NEW, inplace=False).posterior
    given = {x: v.to_numpy().reshape(32, *v.shape[2:] or [1]) for x, v in theirs.items()}
    actions = NEW[study.matched["column"].unique()].to_dict("records")
    ours = np.column_stack([run_density(study, action, outcome) for action in actions])
    np.testing.assert_allclose(ours, density(given), rtol=1e-6)
    if "hsgp" in formula:
        with pytest.raises(ip.ActionError, match="outside the domain of the model's HSGP"):
            study.ask({"x": [300], "w": 5, "diet": "fat"})


def test_the_manuals_fit_serves_as_it_is_and_a_new_group_follows_its_prior(tmp_path):
    page = run_page(ROOT / "docs" / "bambi.md")
    model, study, rows = page["model"], page["planner"].copy(), page["rows"]
    study.undo()
    theirs = {x: v.to_numpy().reshape(1000, -1) for x, v in page["idata"].posterior.items()}
    assert draws(study, "Intercept").mean() == pytest.approx(theirs["Intercept"].mean(), abs=0.1)

    new = theirs["1|site_sigma"] * np.random.default_rng(0).normal(size=(1000, 1))
    means = theirs["Intercept"] + np.where(rows.site == "east", theirs["1|site"][:, :1], new)
    means += (
        theirs["dose"] * rows.dose.to_numpy() + theirs["diet"] * (rows.diet == "lean").to_numpy()
    )
    grid, weights = np.arange(-20, 40, 0.1)[:, None], np.full(1000, 1e-3)
    tables = (0.1 * stats.norm.pdf(grid, x, theirs["sigma"][:, 0]) for x in means.T)
    assert_scores(page["plan"], [table_mi(table, weights) for table in tables], 0.05)

    study.add_levels(site=["mars"])
    study.tell({"dose": 15, "diet": "fat", "site": "mars"}, 10.5)
    study.save(tmp_path / "study.nc")
    resumed = ip.Planner.load(tmp_path / "study.nc", model)
    np.testing.assert_array_equal(draws(resumed, "1|site"), draws(study, "1|site"))
    assert (
        resumed.posterior("1|site[mars]").mean() > resumed.posterior("1|site[coast]").mean() + 0.3
    )
    with pytest.raises(ip.ActionError, match=r"add_levels\(site="):
        study.tell({"dose": 15, "diet": "fat", "site": "wets"}, 2.0)


@pytest.mark.parametrize(
    ("formula", "actions", "options", "message"),
    [
        ("y ~ diet", {"diet": ["vegan"]}, {}, "'vegan'; expected one of the labels"),
        ("y ~ x", {"x": [1], "w": [1]}, {}, "does not use the action 'w'"),
        ("y ~ x + w", {"x": [1]}, {}, "also depends on 'w'"),
        ("y ~ np.cumsum(x)", {"x": [1]}, {}, r"np.cumsum\(x\), which cannot be computed"),
        ("y ~ ranked(x)", {"x": [1]}, {}, r"ranked\(x\), which cannot be computed"),
        ("censored(y, status) ~ x", {"x": [1]}, {}, "limit.*likelihood="),
        ("censored(y, status) ~ x", ip.Rows("censored(y, status)", again=True), {}, "likelihood="),
        ("censored(y, open) ~ x", {"x": [1]}, {}, "limit.*likelihood="),
        ("weighted(y, w) ~ x", {"x": [1]}, {}, "weighted"),
        ("y ~ x", {"x": [1]}, {"data": DATA}, "its own data frame"),
    ],
)
def test_refusals_name_their_cause(formula, actions, options, message):
    with pytest.raises(ip.InfoplanError, match=message):
        planner(bmb.Model(formula, DATA), actions, **options)
