"""`add_levels` against exact answers, and beside the rest of a study."""

import pickle

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats

import pymc_infoplan as ip
from tests.helpers import assert_scores, conjugate, draws, linear_mi, planner
from tests.study.problems import assert_same, plates_model

TOLD = pd.DataFrame({"plate": ["P1", "P2", "P1"], "x": [1.0, 2.0, -1.0], "y": [2.1, 1.4, 0.9]})
LATER = pd.DataFrame({"plate": ["P3", "P3"], "x": [1.0, 2.0], "y": [-0.4, 0.3]})
PLATES = ["P1", "P2", "P3", "P4"]
PRIOR = np.block([[np.ones((4, 4)) + 0.7**2 * np.eye(4), np.zeros((4, 1))], [np.zeros(4), 1]])
"""Of the four effects and the slope."""


def rows(table):
    return np.column_stack([np.eye(4)[pd.Index(PLATES).get_indexer(table["plate"])], table["x"]])


def assert_exact(study, told):
    mean, covariance = conjugate(PRIOR, rows(told), told["y"].to_numpy(), 0.5)
    found, sd = np.c_[draws(study, "effect"), draws(study, "slope")], np.sqrt(np.diag(covariance))
    assert np.abs((found.mean(axis=0) - mean) / sd).max() < 0.1
    assert np.abs((np.cov(found.T) - covariance) / np.outer(sd, sd)).max() < 0.12
    spread = rows(told) @ PRIOR @ rows(told).T + 0.25 * np.eye(len(told))
    evidence = stats.multivariate_normal(cov=spread).logpdf(told["y"])
    assert study.log_evidence == pytest.approx(evidence, abs=0.15)
    return covariance


def begun(model, **options):
    study = planner(model, ip.grid(plate=["P1", "P2"], x=[-1.0, 2.0]), **options)
    study.tell(TOLD[:2])
    study.tell(TOLD[2:])
    return study


@pytest.fixture(scope="module")
def grown():
    study = begun(plates_model())
    study.add_levels(plate=["P3", "P4"])
    return study


@pytest.mark.parametrize("centred", [True, False])
def test_new_levels_have_the_exact_posterior_and_scores(centred):
    study = begun(plates_model(centred=centred))
    before = study.log_evidence, study.log_evidence_se, draws(study, "effect")
    study.add_levels(plate=["P3"])
    study.add_levels(plates="P4")  # by the dimension's name, and independent of P3
    assert (study.log_evidence, study.log_evidence_se) == before[:2]
    np.testing.assert_array_equal(draws(study, "effect")[:, :2], before[2])
    assert study.posterior("effect")["plates"].values.tolist() == PLATES
    covariance = assert_exact(study, TOLD)

    plan = study.ask()
    pd.testing.assert_frame_equal(plan.candidates, ip.grid(plate=PLATES, x=[-1.0, 2.0]))
    assert_scores(plan, linear_mi(covariance, rows(plan.candidates), 0.5))
    study.tell(LATER)
    assert_exact(study, pd.concat([TOLD, LATER]))


def test_runs_from_before_can_be_taken_back(grown):
    study = grown.copy()
    study.undo()
    assert_exact(study, TOLD[:2])
    study.tell(LATER)
    study.retract(study.history["run_id"][0])
    assert_exact(study, pd.concat([TOLD[1:2], LATER]))


def test_a_target_and_a_pending_run_cover_the_new_levels():
    study = begun(plates_model(), target="effect", draws=500)
    ordered = study.ask(ip.grid(plate=["P2"], x=[0.0]))
    study.commit(ordered)
    study.add_levels(plate=["P3", "P4"])
    assert study.pending["plate"].tolist() == ["P2"]
    plan = study.ask(ip.grid(plate=["P3"], x=[0.0]))
    both = rows(pd.concat([TOLD, ordered.actions]))
    covariance = conjugate(PRIOR, both, np.zeros(4), 0.5)[1]
    assert_scores(plan, linear_mi(covariance, rows(plan.candidates), 0.5), slack=0.04)
    study.tell(ordered, 1.0)
    assert study.pending.empty


def test_it_is_saved_and_resumed_with_the_first_model(tmp_path):
    path = tmp_path / "study.nc"
    study = begun(plates_model(), path=path, draws=200)
    study.add_levels(plate=["P3"])
    resumed = ip.Planner.load(path, plates_model(), autosave=False)
    for each in (study, resumed):
        each.add_levels(plate=["P4"])
        each.tell(LATER)
    assert_same(study, resumed)
    pd.testing.assert_frame_equal(study.ask().scores, resumed.ask().scores, check_exact=True)
    assert_same(study, pickle.loads(pickle.dumps(study)))
    assert_same(study, ip.Planner.load(path, plates_model(PLATES)))


def test_a_rebuilt_model_may_declare_some_of_the_levels(grown, tmp_path):
    grown.copy().save(tmp_path / "study.nc")
    model = plates_model(PLATES[:3], centred=True)
    assert_exact(ip.Planner.load(tmp_path / "study.nc", model, rebuild=True), TOLD)


def test_sheets_exports_and_rehearsals_know_the_new_levels(grown, tmp_path):
    study, sheet = grown.copy(), tmp_path / "plate.csv"
    plan = study.ask(ip.grid(plate=["P3"], x=[1.0]))
    study.commit(plan)
    plan.to_csv(sheet)
    pd.read_csv(sheet).assign(plate="p3", y=-0.4).to_csv(sheet, index=False)
    study.tell(sheet)
    assert_exact(study, pd.concat([TOLD, LATER[:1]]))
    assert study.to_arviz().constant_data["plate_told"].values[-1] == "P3"
    assert study.to_model().coords["plates"] == tuple(PLATES)

    truth = {"typical": 0.0, "z": [0, 0, 0, 3.0], "slope": 0.0}
    policy = {"new": {"plate": ["P4"], "x": [0.0]}}
    options = {"truth": truth, "policies": policy, "var_names": "z", "random_seed": 1}
    sd = ip.simulate(grown, steps=2, repeats=2, **options).summary()["sd"]
    assert sd.is_monotonic_decreasing


def test_rivals_keep_their_odds_and_go_on_exactly():
    with pm.Model() as pooled:
        x = pm.Data("x", np.zeros(0))
        pm.Normal("y", pm.Normal("typical") + pm.Normal("slope") * x, 0.5, observed=np.zeros(0))
    study = begun(ip.compare_models({"pooled": pooled, "plates": plates_model()}))
    before = study.model_probabilities
    study.add_levels(plate=["P3"])
    pd.testing.assert_series_equal(study.model_probabilities, before, check_exact=True)
    assert set(study.ask().candidates["plate"]) == {"P1", "P2", "P3"}
    study.tell(LATER[:1].assign(y=1.0))

    told = pd.concat([TOLD, LATER[:1].assign(y=1.0)])
    priors = [PRIOR - np.diag([0.49] * 4 + [0]), PRIOR]
    spreads = [rows(told) @ x @ rows(told).T + 0.25 * np.eye(4) for x in priors]
    evidence = np.array([stats.multivariate_normal(cov=x).pdf(told["y"]) for x in spreads])
    np.testing.assert_allclose(study.model_probabilities, evidence / evidence.sum(), atol=0.04)


def test_a_failed_save_leaves_the_planner_as_it_was(tmp_path):
    path = tmp_path / "study.nc"
    study = planner(plates_model(), {"plate": "P1", "x": [1.0]}, path=path, draws=50)
    before = study.copy()
    path.write_bytes(b"another's")
    with pytest.raises(ip.FileError):
        study.add_levels(plate=["P3"])
    assert_same(study, before)
    assert len(study.ask().scores) == 1


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "expected new labels for a dimension"),
        ({"well": ["A1"]}, "got 'well'.* has 'plates'"),
        ({"plate": ["P5"], "x": [1.0]}, "got 'x'"),
        ({"plate": ["P1"]}, "'P1' twice"),
        ({"plate": ["P5", "P5"]}, "'P5' twice"),
        ({"plate": ["P5"], "plates": ["P6"]}, "'plates' twice"),
        ({"plate": []}, "0 labels"),
        ({"plate": range(10**9)}, "expected 1 to 10,000"),
        ({"plate": {"P5", "P6"}}, "is a set"),
        ({"plate": [np.nan]}, "label nan"),
        ({"plate": None}, "label None"),
    ],
)
def test_bad_arguments(grown, given, message):
    with pytest.raises(ip.OptionError, match=message):
        grown.copy().add_levels(**given)


def test_a_network_has_no_levels():
    network = ip.GeneNetwork(["a", "b"], prior=ip.NetworkPrior(centre=0, scale=1))
    with pytest.raises(ip.OptionError, match="cannot be used with a gene network"):
        planner(network, network.knockouts(), draws=20).add_levels(gene=["c"])
