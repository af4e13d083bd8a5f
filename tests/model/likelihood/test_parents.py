"""An outcome that is chosen by `measure` comes with the outcomes that it depends on."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats

import pymc_infoplan as ip
from tests.helpers import assert_scores, draws, planner, rough_planner, table_mi

NONE = np.zeros(0, dtype=int)
STAGES = ["sprouted", "flowered", "fruited"]
ACTIONS = ip.grid(sown=[4], measure=STAGES)


def stages(chained=True):
    """Each stage keeps the same unknown share of the plants of the stage before."""
    with pm.Model() as model:
        sown, share = pm.Data("sown", NONE), pm.Beta("share", 2, 2)
        count = sown
        for name in STAGES:
            count = pm.Binomial(name, count if chained else sown, share, observed=NONE)
    return model


@pytest.fixture(scope="module")
def study():
    return planner(stages(), ACTIONS)


def test_scores_are_those_of_all_the_stages_up_to_the_chosen_one(study):
    share, expected = stats.beta(2, 2).ppf((np.arange(500) + 0.5) / 500), []
    for depth in (1, 2, 3):
        counts = np.indices([5] * depth).reshape(depth, -1, 1)
        trials = [4, *counts[:-1]]
        terms = [stats.binom.pmf(k, n, share) for k, n in zip(counts, trials, strict=True)]
        expected.append(table_mi(np.prod(terms, axis=0), np.full(500, 1 / 500)))
    assert_scores(study.ask(), expected)


def test_a_run_is_told_with_its_earlier_stages(study):
    study, action = study.copy(), {"sown": 4, "measure": "flowered"}
    for outcome in (2, {"flowered": 2}, {"sprouted": 3, "flowered": 2, "fruited": 1}):
        with pytest.raises(ip.OutcomeError, match="'sprouted', 'flowered'"):
            study.tell(action, outcome)
    study.tell(action, {"flowered": 2, "sprouted": 3})
    assert stats.kstest(draws(study, "share"), stats.beta(2 + 5, 2 + 2).cdf).statistic < 0.04


def test_a_sheet_has_the_earlier_stages_and_the_study_resumes(study, tmp_path):
    study = study.copy()
    study.ask({"sown": [4], "measure": ["flowered"]}).to_csv(tmp_path / "runs.csv")
    sheet = pd.read_csv(tmp_path / "runs.csv")
    assert [name for name in STAGES if name in sheet] == STAGES[:2]
    sheet.assign(sprouted=3, flowered=2).to_csv(tmp_path / "runs.csv", index=False)
    study.tell(tmp_path / "runs.csv")
    study.save(tmp_path / "study.nc")
    resumed = ip.Planner.load(tmp_path / "study.nc", stages())
    assert resumed.history[STAGES[:2]].to_numpy().tolist() == [[3, 2]]


def test_a_prediction_concerns_the_named_outcome_alone(study):
    found = study.predict({"sown": [4]}, outcome="flowered", noise=True)
    assert found.shape == (4, 1000, 1)
    assert found.mean() == pytest.approx(4 * stats.beta(2, 2).moment(2), abs=0.08)
    scores = study.ask(target=ip.Predictions({"sown": [4]}, outcome="sprouted")).scores["mi"]
    assert scores.is_monotonic_increasing


def test_an_observed_count_is_not_silently_held_fixed():
    with pm.Model() as model:
        share = pm.Beta("share", 2, 2)
        sprouted = pm.Binomial("sprouted", 9, share, observed=2)
        pm.Binomial("flowered", sprouted, share, observed=1)
    actions = {"measure": ["flowered"]}
    with pytest.raises(ip.ModelError, match="depends on the observed variable 'sprouted'"):
        rough_planner(model, actions)
    held = rough_planner(model, actions, outcomes=["flowered"])
    assert held.predict(actions, noise=True).max() == 2
    afresh = rough_planner(model, actions, outcomes=["sprouted", "flowered"])
    assert afresh.predict(actions, noise=True).max() > 2


def test_rivals_must_agree_on_what_is_measured():
    rivals = ip.compare_models({"chained": stages(), "apart": stages(chained=False)})
    with pytest.raises(ip.ModelError, match="disagree about which those are"):
        planner(rivals, ACTIONS)
