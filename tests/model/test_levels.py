"""Which models can take new levels, and what their latents then are."""

import pickle

import cloudpickle
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import pymc_infoplan as ip
from pymc_infoplan.model.levels import resizing
from tests.helpers import draws, fit, planner


def model_of(effects, labels=("a", "b"), **coords):
    """y is Normal around the effect of a group, which `effects()` makes."""
    with pm.Model(coords={"groups": labels, **coords}) as model:
        group = pm.Data("group", np.zeros(0, dtype=int))
        pm.Normal("y", effects()[group], 1, observed=np.zeros(0))
    return model


def assert_follows(sample, distribution):
    assert stats.kstest(sample, distribution.cdf).statistic < 0.04


def plain():
    return pm.Normal("e", dims="groups")


def test_an_unknown_spread_agrees_with_a_planner_that_declared_the_level():
    def effects():
        return pm.Normal("e", pm.Normal("mu"), pm.LogNormal("tau", 0, 0.5), dims="groups")

    told = pd.DataFrame({"group": list("aabbcc"), "y": [2.5, 3.1, -1.0, -0.4, 1.0, 1.8]})
    added = planner(model_of(effects), {"group": ["a", "b"]})
    declared = planner(model_of(effects, list("abcd")), {"group": list("abcd")})
    for study in (added, declared):
        study.tell(told[:4])
    added.add_levels(group=["c", "d"])
    for study in (added, declared):
        study.tell(told[4:])
    one, other = (np.c_[draws(x, "e"), draws(x, "tau")] for x in (added, declared))
    assert stats.ks_2samp(one, other).statistic.max() < 0.06
    assert added.log_evidence == pytest.approx(declared.log_evidence, abs=0.15)
    np.testing.assert_allclose(added.ask().scores["mi"], declared.ask().scores["mi"], atol=0.06)


def test_each_kind_of_variable_along_the_dimension_follows_its_prior():
    def effects():
        chol, *_ = pm.LKJCholeskyCov("chol", n=2, eta=2, sd_dist=pm.LogNormal.dist(0, 0.3))
        pm.Deterministic("factor", chol)
        pair = pm.MvNormal("pair", [1, -1], chol=chol, dims=("groups", "part"))
        pm.Gamma("vague", 0.001, 0.001, dims="groups", initval=[1.0, 2.0])
        pm.Beta("across", np.array([[1], [4]]), 2, dims=("part", "groups"))
        pm.Dirichlet("shares", [1, 3], dims=("groups", "part"))
        pm.ZeroSumNormal("contrast", dims=("groups", "part"))
        pm.Bernoulli("responds", 0.3, dims="groups")
        robust = pm.StudentT("robust", nu=4, mu=pair[:, 0], sigma=2, dims="groups")
        return pm.Deterministic("walk", pt.cumsum(robust), dims="groups")

    study = planner(model_of(effects, part=["u", "v"]), {"group": ["a"]})
    old = study.to_arviz().posterior
    study.add_levels(groups=["c"])
    new = study.to_arviz().posterior
    for name in old.data_vars:
        np.testing.assert_array_equal(new.sel(groups=["a", "b"])[name], old[name])

    pair = draws(study, "pair")[:, 2]
    white = np.linalg.solve(draws(study, "factor"), (pair - [1, -1])[..., None])[..., 0]
    assert_follows((white**2).sum(axis=1), stats.chi2(2))
    assert_follows(draws(study, "robust")[:, 2] - pair[:, 0], stats.t(4, scale=2))
    assert_follows(draws(study, "across")[:, 1, 2], stats.beta(4, 2))
    assert_follows(draws(study, "shares")[:, 2, 0], stats.beta(1, 3))
    assert_follows(draws(study, "contrast")[:, 2, 0], stats.norm(0, 0.5**0.5))
    assert draws(study, "responds")[:, 2].mean() == pytest.approx(0.3, abs=0.03)
    underflows = special.gammainc(0.001, 1e-300) * np.exp(0.001 * (np.log(1e300 / 1e3) - 745))
    assert np.mean(draws(study, "vague")[:, 2] == 0) == pytest.approx(underflows, abs=0.04)


def test_data_along_the_dimension_are_given_with_the_labels(tmp_path):
    def effects():
        weight = pm.Data("weight", [1.0, 2.0], dims="groups")
        site = pm.Data("site", [0, 1], dims="groups")
        mean = pm.Normal("of_site", dims="sites")[site] + 3 * weight
        return pm.Normal("e", mean, 0.5, dims="groups")

    model = model_of(effects, sites=["north", "south"])
    study = planner(model, {"group": ["a", "b"]}, path=tmp_path / "study.nc")
    for given, message in [
        ({"weight": 1.0}, "'site' has a value for each of 'groups'"),
        ({"weight": [1, 2, 3], "site": 0}, r"shape \(3,\); expected \(2,\)"),
        ({"weight": [1, np.nan], "site": 0}, "pm.Data 'weight' has the value nan"),
        ({"weight": 1, "site": "west"}, "one of the labels 'north', 'south'"),
    ]:
        with pytest.raises(ip.OptionError, match=message):
            study.add_levels(groups=["c", "d"], **given)
    weight = pd.Series({"d": 4.0, "c": 3.0})
    study.add_levels(groups=["c", "d"], sites=["west"], site=["west", "north"], weight=weight)
    for each in (study, ip.Planner.load(tmp_path / "study.nc", model)):
        noise = draws(each, "e")[:, 2:] - draws(each, "of_site")[:, [2, 0]] - [9, 12]
        assert_follows(noise.ravel(), stats.norm(0, 0.5))
    assert model.coords["groups"] == ("a", "b")


def test_an_addition_does_not_repeat_the_earlier_ones(monkeypatch):
    added, resize = [], resizing.resize

    def recording(model, levels, inputs):
        added.extend(levels.labels["groups"])
        resize(model, levels, inputs)

    monkeypatch.setattr(resizing, "resize", recording)
    study = planner(model_of(plain), {"group": ["a"]}, draws=500)
    for label in "cde":
        study.add_levels(groups=[label])
    study = pickle.loads(cloudpickle.dumps(study))
    study.add_levels(groups=["f"])
    assert added == list("cdef")
    study.tell({"group": "d"}, 2.0)
    np.testing.assert_allclose(draws(study, "e").mean(axis=0), [0, 0, 0, 1, 0, 0], atol=0.15)


def test_an_index_without_labels_gains_positions():
    def effects():
        return (pm.Normal("z", dims=("groups", "part")) @ np.array([[1, 0.5], [0, 1]]))[:, 1]

    study = planner(model_of(effects, part=["u", "v"]), ip.Box(group=[0, 1]), draws=200)
    study.tell(pd.DataFrame({"group": [0, 1], "y": [0.3, 0.1]}))
    study.add_levels(groups=["c"])
    assert study.ask().action == {"group": 2}


def test_positions_after_a_reference_level_gain_the_new_ones():
    model = model_of(lambda: pt.concatenate([[0.0], plain()]))
    study = planner(model, {"group": [0, 1, 2]}, draws=500)
    study.add_levels(groups=["c", "d"])
    assert study.ask().candidates["group"].tolist() == [0, 1, 2, 3, 4]
    study.tell({"group": 4}, 2.0)
    np.testing.assert_allclose(draws(study, "e").mean(axis=0), [0, 0, 0, 1], atol=0.15)


@pytest.mark.parametrize("ordered", [False, True])
def test_a_new_level_may_not_take_the_index_of_a_candidate_or_a_pending_run(ordered):
    model = model_of(lambda: pt.concatenate([plain(), [0.0]]))
    study = planner(model, {"group": [0, 1] if ordered else [0, 1, 2]}, draws=50)
    if ordered:
        study.commit(study.ask({"group": [2]}))
    with pytest.raises(ip.ModelError, match="at group=2 would measure something else"):
        study.add_levels(groups=["c"])


def test_a_dimension_that_no_variable_has_is_refused():
    study = planner(model_of(lambda: pm.Normal("e", shape=2)), {"group": [0, 1]}, draws=50)
    with pytest.raises(ip.OptionError, match="No variable lies along 'groups'"):
        study.add_levels(groups=["c"])


def test_a_likelihood_function_reaches_the_new_level():
    with pm.Model(coords={"groups": ["a"]}) as model:
        plain()

    def likelihood(model, group):
        return pm.Normal.dist(model["e"][group], 1)

    study = planner(model, {"group": ["a"]}, likelihood=likelihood)
    study.add_levels(group=["b"])
    study.tell({"group": "b"}, 2.0)
    assert_follows(draws(study, "e")[:, 1], stats.norm(1, 0.5**0.5))


def test_rows_that_are_not_observed_gain_the_new_row():
    with pm.Model(coords={"sites": ["near", "mid"]}) as model:
        pm.Normal("y", pm.Normal("trend") * pm.Data("km", [1.0, 2.0], dims="sites"), dims="sites")
    study = planner(model, ip.Rows("y"), draws=200)
    study.tell({"row": "mid"}, 0.5)
    study.add_levels(sites=["far"], km=[9.0])
    assert study.ask().action == {"row": "far"}


@pytest.mark.parametrize(
    ("labels", "new"),
    [
        ([0, 1], [5, 2]),
        ([2, 3], [4, 5]),
        (["1", "2"], ["3", "4"]),
        (pd.date_range("2024-01-01", periods=2), pd.date_range("2024-02-01", periods=2)),
        ([("a", 1), ("a", 2)], [("b", 1), ("b", 2)]),
    ],
)
def test_a_label_keeps_its_meaning(labels, new, tmp_path):
    def text(label):
        return str(label) if isinstance(label, tuple) else label

    model = model_of(plain, labels)
    study = planner(model, {"group": [text(labels[0])]}, draws=250, path=tmp_path / "study.nc")
    study.tell({"group": text(labels[0])}, 2.0)
    for label in new:
        study.add_levels(group=[label])
    study = ip.Planner.load(tmp_path / "study.nc", model)
    study.tell({"group": text(new[0])}, -2.0)
    np.testing.assert_allclose(draws(study, "e").mean(axis=0), [1, 0, -1, 0], atol=0.2)
    assert study.ask().action == {"group": text(new[1])}
    assert study.to_model().coords["groups"] == (*labels, *new)


def test_a_label_may_not_take_the_place_of_a_position():
    study = planner(model_of(plain), {"group": [0, 1]}, draws=50)
    with pytest.raises(ip.OptionError, match="gives 'group' by position"):
        study.add_levels(group=["1"])


def with_potential():
    pm.Potential("tie", -((e := plain()).sum() ** 2))
    return e


def observed_by_level():
    pm.Normal("pilot", (e := plain()), observed=[0.1, 0.2], dims="groups")
    return e


def flat_with_data():
    pm.Normal("pilot", (e := pm.Flat("e", dims="groups"))[[0, 1]], observed=[0.1, 0.2])
    return e


def misdrawn():
    def logp(value, mu):
        return pm.logp(pm.Normal.dist(mu), value)

    def random(mu, rng=None, size=None):
        return rng.normal(mu, 3, size)

    return pm.CustomDist("e", 0.0, logp=logp, random=random, dims="groups")


ORDERED = {"transform": pm.distributions.transforms.ordered, "initval": [0, 1], "dims": "groups"}
REFUSED = {
    "'e', a ZeroSumNormal, ties": lambda: pm.ZeroSumNormal("e", dims="groups"),
    "'e', a Dirichlet, ties": lambda: pm.Dirichlet("e", np.ones(2), dims="groups"),
    "'e', a MvNormal, ties": lambda: pm.MvNormal("e", np.zeros(2), np.eye(2), dims="groups"),
    "'e' has a transform of its own": lambda: pm.Normal("e", **ORDERED),
    "'e' keeps its shape": lambda: pm.Normal("e", shape=2, dims="groups"),
    "'e' cannot be computed": lambda: pm.Normal("e", [0.0, 1.0], dims="groups"),
    "'e' need a proper prior": flat_with_data,
    "density of 'tie' would change": with_potential,
    "density of the runs so far would change": lambda: (e := plain()) - e.mean(),
    "density of 'e' would change": lambda: pm.Normal(
        "e", pm.Normal("u", dims="groups").max(), dims="groups"
    ),
    "'pilot' is observed once for each level": observed_by_level,
    "Draws of 'e' could not be shown": misdrawn,
}


def any_draws(model, chains, draws, **_):
    """Stands in for a sampler, where only a refusal is tested."""
    rng, count = np.random.default_rng(0), chains * draws
    values = np.sort(rng.dirichlet([5, 5], count))
    return fit(**{rv.name: values for rv in model.free_RVs})


@pytest.mark.filterwarnings("ignore::pymc_infoplan.InfoplanWarning")
@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_drawn_exactly_is_refused_by_name(message):
    study = planner(model_of(REFUSED[message]), {"group": ["a"]}, draws=250, sampler=any_draws)
    if "runs" in message:
        study.tell({"group": "a"}, 0.5)
    with pytest.raises(ip.ModelError, match=f"Cannot add 'c' to 'groups'.*{message}"):
        study.add_levels(group=["c"])
    assert study.posterior("e").sizes["groups"] == 2


def test_a_value_of_the_only_level_is_not_lent_to_a_new_one():
    model = model_of(lambda: plain() + pm.Data("weight", [70.0]), ["a"])
    with pytest.raises(ip.ModelError, match="'weight' has an axis of length 1"):
        planner(model, {"group": ["a"]}, draws=50).add_levels(group=["b"])


def test_a_level_that_an_array_of_the_model_lacks_is_refused():
    with pm.Model(coords={"groups": ["a", "b"]}) as model:
        group = pm.Data("group", np.zeros(0, dtype=int))
        pm.Normal("y", plain()[group], pt.constant([1.0, 2.0])[group], observed=np.zeros(0))
    with pytest.raises(ip.ActionError, match=r"Cannot add 'c'.* index outside 0 to 1"):
        planner(model, {"group": ["a"]}, draws=50).add_levels(group=["c"])


def test_an_outcome_over_all_levels_is_refused():
    with pm.Model(coords={"groups": ["a", "b"]}) as model:
        plain()
    study = planner(model, {"x": [1.0]}, likelihood=lambda m, x: pm.Normal.dist(m["e"] * x))
    with pytest.raises(ip.ModelError, match="outcome 'y' has a value for each level"):
        study.add_levels(groups=["c"])
