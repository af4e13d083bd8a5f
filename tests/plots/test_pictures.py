import sys

import matplotlib
import numpy as np
import pymc as pm
import pytest
from matplotlib import pyplot
from scipy import stats

import pymc_infoplan as ip
from tests.helpers import conjugate
from tests.study.problems import LABELS, fresh

matplotlib.use("Agg")


@pytest.fixture(autouse=True)
def closed():
    yield
    pyplot.close("all")


def test_a_curve_shows_the_scores_and_their_errors():
    plan, own = fresh("line").ask({"x": [2.0, 0.0, 1.0]}, cost=[4, 1, 1]), pyplot.subplots()[1]
    assert plan.plot(ax=own) is own
    curve, _, [bars] = own.containers[0]
    scores = plan.scores.iloc[[1, 2, 0]]
    np.testing.assert_allclose(curve.get_xydata(), np.column_stack([[0, 1, 2], scores["mi"]]))
    np.testing.assert_allclose(np.ptp(bars.get_segments(), axis=1)[:, 1], 4 * scores["se"])
    divided = plan.plot(per_cost=True).containers[0][0].get_xydata()[:, 1]
    np.testing.assert_allclose(divided, scores["mi"] / [1, 1, 4])


def test_a_map_puts_each_score_in_its_place():
    plan = fresh("box").ask({"x": [[a, b] for b in (0, 1) for a in (0, 1, 2)]})
    ax = plan.plot()
    np.testing.assert_allclose(ax.collections[0].get_array().ravel(), plan.scores["mi"])
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("x[0]", "x[1]")


def test_a_batch_shows_its_runs_and_their_replicates():
    ax = fresh("line").evaluate({"x": [2.0, 0.0, 2.0, 2.0]}).plot()
    [stems] = [x for x in ax.collections if hasattr(x, "get_segments")]
    assert sorted(tuple(x[1]) for x in stems.get_segments()) == [(0, 1), (2, 3)]
    ax = fresh("box").evaluate({"x": [[0.0, 1.0], [1.0, 0.0], [0.0, 1.0]]}).plot()
    assert [(x.get_position(), x.get_text()) for x in ax.texts] == [((0, 1), "2")]


def test_labels_stay_text_in_bars_and_html():
    study = fresh("labels")
    plan = study.ask(batch=len(LABELS))
    ax = plan.plot()
    ax.figure.canvas.draw()
    assert r"<b>\$x\$</b>" in [label.get_text() for label in ax.get_yticklabels()]
    ax = (single := study.ask()).plot()
    ax.figure.canvas.draw()
    assert r"<b>\$x\$</b>" in [label.get_text() for label in ax.get_yticklabels()]
    assert ax.get_ylabel() == "arm"
    assert sorted(bar.get_width() for bar in ax.patches) == sorted(single.scores["mi"])
    study.commit(plan)
    for html in (plan._repr_html_(), study._repr_html_()):
        assert "<b>" not in html
        assert all(f"<td>{x}</td>" in html for x in ("&lt;b&gt;$x$&lt;/b&gt;", "007", "=A1"))


def legend_clear_of_the_data(figure):
    """Return the legend's texts, once it is seen to lie on the page and over no axes."""
    figure.canvas.draw()
    [legend] = figure.legends + [ax.get_legend() for ax in figure.axes if ax.get_legend()]
    box = legend.get_window_extent()
    assert all(figure.bbox.contains(*corner) for corner in box.corners())
    assert not any(box.overlaps(ax.bbox) for ax in figure.axes)
    return [text.get_text().replace("\n", " ") for text in legend.get_texts()]


def test_eight_groups_are_named_beside_the_data():
    groups = ["_blank", *(f"compound {i} from the second screen" for i in range(7))]
    with pm.Model(coords={"group": groups}) as model:
        slope = pm.Normal("slope", 0, np.arange(1, 9), dims="group")
        mean = slope[pm.Data("group_idx", np.zeros(0, int))] * pm.Data("x", np.zeros(0))
        pm.Normal("y", mean, observed=np.zeros(0))
    study = ip.Planner(model, ip.grid(group_idx=groups, x=[0.1, 0.2]), draws=100, random_seed=0)
    assert legend_clear_of_the_data(study.ask().plot().figure) == [*groups, "chosen"]
    policies = dict.fromkeys(groups, "random")
    result = ip.simulate(study, steps=1, repeats=2, policies=policies, random_seed=0)
    assert legend_clear_of_the_data(result.plot()[0].figure) == groups
    assert legend_clear_of_the_data(result.plot_metrics()[0].figure) == groups


def test_labels_with_commas_keep_their_own_curves():
    coords = {"drug": ["a, b", "a"], "site": ["c", "b, c"]}
    with pm.Model(coords=coords) as model:
        slope = pm.Normal("slope", dims=("drug", "site"))
        drug, site = (pm.Data(f"{dim}_idx", np.zeros(0, int)) for dim in coords)
        pm.Normal("y", slope[drug, site] * pm.Data("x", np.zeros(0)), observed=np.zeros(0))
    actions = ip.grid(drug_idx=coords["drug"], site_idx=coords["site"], x=[0.1, 0.2])
    ax = ip.Planner(model, actions, draws=100, random_seed=0).ask().plot()
    names = ["'a, b', c", "'a, b', 'b, c'", "a, c", "a, 'b, c'", "chosen"]
    assert legend_clear_of_the_data(ax.figure) == names


def test_the_course_shows_the_posterior_after_each_step():
    study, x, y = fresh("line"), np.array([1.0, -1.0, 2.0]), np.array([1.0, -0.5, 2.0])
    for run in zip(x, y, strict=True):
        study.tell({"x": run[0]}, run[1])
    actions, slope, ess = study.plot("b", prob=0.8)
    np.testing.assert_array_equal(actions.collections[0].get_offsets()[:, 1], x)
    np.testing.assert_array_equal(ess.lines[0].get_ydata(), study.diagnostics["ess"])
    band = slope.collections[0].get_paths()[0].vertices
    for n in range(4):
        mean, covariance = conjugate(np.eye(2), np.vander(x, 2, True)[:n], y[:n])
        # A step's two heights stand at both of its ends.
        edges = np.intersect1d(*(band[np.isclose(band[:, 0], x), 1] for x in (n, min(n + 1, 3.18))))
        expected = stats.norm.interval(0.8, mean[1], covariance[1, 1] ** 0.5)
        np.testing.assert_allclose([edges.min(), edges.max()], expected, atol=0.12)
    with pytest.raises(ip.InfoplanError, match="var_names has 'c'"):
        study.plot("c")


def test_the_course_names_elements_as_a_target_does():
    with pm.Model(coords={"site": ["north", "south, low"], "day": [1, 2]}) as model:
        effect = pm.Normal("effect", dims=("site", "day"))
        pm.Normal("y", effect.sum() * pm.Data("x", np.zeros(0)), observed=np.zeros(0))
    study = ip.Planner(model, {"x": [1.0]}, draws=50, random_seed=0)
    study.tell({"x": 0.1}, 0.0)
    for text, labels in {
        "effect[0,2]": ["effect[north, 2]"],
        "effect[north]": ["effect[north, 1]", "effect[north, 2]"],
        "effect[:, 1]": ["effect[north, 1]", "effect[south, low, 1]"],
        "effect[south, low, 2]": ["effect[south, low, 2]"],
    }.items():
        assert [ax.get_ylabel().replace("\n", " ") for ax in study.plot(text)[1:-1]] == labels
    with pytest.raises(ip.InfoplanError, match=r"var_names has 'effect\[north, 0\]'"):
        study.plot("effect[north, 0]")


def test_the_course_of_a_comparison_ends_at_its_probabilities():
    study = fresh("comparison")
    study.tell({"x": 0.0}, 2.0)
    lines = study.plot()[1].lines
    np.testing.assert_allclose([x.get_ydata()[0] for x in lines], [0.3, 0.7])
    np.testing.assert_allclose([x.get_ydata()[-1] for x in lines], study.model_probabilities)


def test_a_missing_extra_says_how_to_install_it(monkeypatch, tmp_path):
    study = fresh("line")
    (tmp_path / "a.xlsx").touch()
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(ImportError, match=r"\[excel\]"):
        study.tell(tmp_path / "a.xlsx")
