import io

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.figure import Figure

import pymc_infoplan as ip
from pymc_infoplan.core.compat import as_result

GENES = ["$\\nonsense$", "_b", "c"]
NETWORK = ip.GeneNetwork(GENES)


@pytest.fixture
def posterior():
    weights = np.zeros((2, 2, 3, 3))
    weights[..., 0, 1] = [[1, 2], [3, 0]]
    weights[..., 1, 0] = [[0, 0], [0, 5]]
    weights[..., 2, 1] = -1
    draws = {"weights": (("chain", "draw", "parent", "child"), weights)}
    return as_result({"posterior": xr.Dataset(draws, coords={"parent": GENES, "child": GENES})})


def test_edge_table(posterior):
    table = NETWORK.edge_table(posterior)
    assert len(table) == 6
    assert table.iloc[0].tolist() == ["c", "_b", 1, 0, -1, 0, -1]
    assert table.iloc[1].tolist() == [GENES[0], "_b", 0.75, 0.25, 2, 1, 1.5]
    assert table["weight"][3:].isna().all()


def test_networkx_gets_every_gene_and_the_likely_edges(posterior):
    graph = NETWORK.to_networkx(posterior, threshold=0.8)
    assert list(graph.nodes) == GENES
    assert list(graph.edges(data="weight")) == [("c", "_b", -1)]
    assert NETWORK.to_networkx(posterior, threshold=0).number_of_edges() == 3


def test_plot_points_edges_at_children_and_keeps_names_as_text(posterior):
    ax = NETWORK.plot(posterior, ax=Figure().subplots())
    ax.figure.savefig(io.BytesIO(), format="png")
    name_at = {tuple(text.xy): text.get_text() for text in ax.texts if text.get_text()}
    arrows = [text for text in ax.texts if text.arrow_patch]
    drawn = {(name_at[tuple(arrow.xyann)], name_at[tuple(arrow.xy)]) for arrow in arrows}
    assert drawn == {("c", "_b"), (GENES[0], "_b")}


def test_a_wrong_posterior_or_threshold_is_refused(posterior):
    with pytest.raises(ip.InfoplanError, match="not this network's"):
        ip.GeneNetwork(["x", "y", "z"]).edge_table(posterior)
    with pytest.raises(ip.InfoplanError, match="Expected a Planner"):
        NETWORK.edge_table(np.ones(3))
    with pytest.raises(ip.InfoplanError, match="threshold"):
        NETWORK.plot(posterior, threshold=50)


def test_no_knockout_stays_none_in_tables():
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(8, 2)), columns=["a", "b"])
    network = ip.GeneNetwork(["a", "b"], data)
    planner = ip.Planner(network, network.knockouts(), draws=50, random_seed=0, progressbar=False)
    planner.tell({"knockout": None}, {"a": 0.1, "b": 0.2})
    planner.tell({"knockout": "a"}, {"a": 0.0, "b": 0.2})
    assert planner.history["knockout"].tolist() == [None, "a"]
    assert set(planner.ask().candidates["knockout"]) == {None, "a", "b"}
