import numpy as np
import pandas as pd
import pytest

import pymc_infoplan as ip
from pymc_infoplan.core.runs import as_column
from tests.networks import reference as ref

DATA = ref.table()
LEVELS = {"a": 0.0, "b": 1.0, "c": -1.0, "d": 0.4}


def changed(row, column, value):
    data = DATA.astype(object)
    data.loc[row, column] = value
    return data


@pytest.mark.parametrize(
    ("genes", "message"),
    [
        (["a", "b", "a"], "'a' more than once"),
        ([f"g{i}" for i in range(100_000)], "from 2 to 60 genes; got 100000"),
        (["a"], "from 2 to 60"),
        ("abc", "list of names"),
        (DATA, "list of names"),
        (["a", 7], "got 7"),
        (["a", "level"], "'level', a reserved name"),
    ],
)
def test_bad_genes(genes, message):
    with pytest.raises(ip.InfoplanError, match=message):
        ip.GeneNetwork(genes)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (DATA.drop(columns="c"), "none for 'c'"),
        (DATA.assign(e=1.0), "columns 'e'"),
        (DATA.rename(columns={"level": "a"}), "more than one column called 'a'"),
        (DATA.assign(d=2.0), "'d' is constant in data"),
        (DATA.assign(d=[2.0] * 8 + [0, 1, 3]), "'d' is constant in the observational rows"),
        (DATA.to_numpy(), "got a ndarray"),
        ({"a": [1, 2], "b": [1]}, "mapping of names to columns"),
        (changed(3, "b", np.nan), "'b' is missing from data row 3"),
        (changed(10, "a", None), "'a' is missing from data row 10"),
        (changed(3, "b", np.inf), "'b' in data row 3 must be one finite number"),
        (changed(3, "b", "n/a"), "'b' in data row 3 .* got 'n/a'"),
        (changed(3, "b", "1,5").astype({"b": str}), "row 3 .* got '1,5' in this column"),
        (DATA.reindex(range(len(DATA) + 1)), "Every level is missing from data row 11"),
        (changed(2, "knockout", "z"), "knockout of data row 2 is 'z'"),
        (changed(2, "drug", 1), "drug of data row 2 is 1"),
        (changed(8, "b", 0.3), "'b' is clamped to 0 in data row 8, but .* 0.3"),
        (changed(8, "level", "low"), "level of data row 8"),
        (changed(8, "drug", "b"), "'b' is both the knockout and the drug of data row 8"),
        (changed(10, "level", 2.0), "a drug sets no level"),
        (changed(9, "d", 1e9), "1e\\+09 of 'd' is more than 100,000 times"),
    ],
)
def test_bad_data(data, message):
    with pytest.raises(ip.InfoplanError, match=message):
        ip.GeneNetwork(ref.GENES, data)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"required": [("a", "b")], "forbidden": [("a", "b")]}, "'a' -> 'b' is both"),
        ({"required": [("a", "b"), ("b", "c"), ("c", "a")]}, "cycle .*'b' -> 'c'"),
        ({"required": [("a", "a")]}, "cycle 'a' -> 'a'"),
        ({"required": [("a", "d"), ("b", "d")], "max_parents": 1}, "'d' has the required parents"),
        ({"forbidden": [("a", "z")]}, "forbidden names 'z'"),
        ({"required": ("a", "b")}, "pairs"),
        ({"max_parents": 16}, "from 1 to 15"),
        ({"moves": "gibbs"}, "moves must be one of"),
        ({"effort": 3}, "drawn exactly"),
        ({"moves": "mixed", "effort": np.nan}, "effort must be"),
        ({"prior": {"scale": 1}}, "NetworkPrior"),
        ({"prior": ip.NetworkPrior(scale=0)}, "scale for 'a' must be a positive"),
        ({"prior": ip.NetworkPrior(centre={"a": 0})}, "centre for 'b'"),
        ({"prior": ip.NetworkPrior(centre=LEVELS | {"z": 0})}, "names 'z'"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ip.InfoplanError, match=message):
        ip.GeneNetwork(ref.GENES, DATA, **options)


def test_limits_of_the_prior_and_the_exact_sampler():
    with pytest.raises(ip.InfoplanError, match="weight_sd must be"):
        ip.NetworkPrior(weight_sd=-1)
    with pytest.raises(ip.InfoplanError, match="at most 15 genes; got 16"):
        ip.GeneNetwork([f"g{i}" for i in range(16)], moves="exact")


@pytest.mark.parametrize("data", [None, DATA[7:]])
@pytest.mark.parametrize("prior", [None, ip.NetworkPrior(scale=1)])
def test_planning_with_under_two_observational_rows_needs_a_prior(data, prior):
    assert len(ip.GeneNetwork(ref.GENES, data, prior=prior).knockouts()) == 5
    with pytest.raises(ip.InfoplanError, match="explicit prior"):
        ref.problem(data, prior=prior)


@pytest.mark.parametrize("name", ["likelihood", "outcomes", "idata", "sampler", "move", "target"])
def test_options_for_pymc_models_are_refused(name):
    with pytest.raises(ip.InfoplanError, match=f"{name}= cannot be used with a gene network"):
        ip.Planner(ip.GeneNetwork(ref.GENES, DATA), {"knockout": [None]}, **{name: "edges"})


def test_blanks_of_every_kind_mean_nothing_was_done():
    blanks = np.array([None, np.nan, "", pd.NA, "b"], dtype=object)
    checked = ref.problem().schema.check_actions({"drug": blanks, "level": np.full(5, np.nan)})
    assert {name: column.tolist() for name, column in checked.items()} == {
        "knockout": [None] * 5,
        "level": [0.0] * 5,
        "drug": [None] * 4 + ["b"],
    }


@pytest.mark.parametrize(
    ("actions", "message"),
    [
        ({"knockout": ["a", "z"]}, "knockout of row 1 of the actions is 'z'"),
        ({"knockout": ["a"], "dose": [1.0]}, "got 'dose'"),
        ({"level": [1.0]}, "needs 'knockout' or 'drug'"),
        ({"knockout": [["a", "b"]]}, "not a gene"),
        ({"knockout": ["a"], "level": [np.inf]}, "finite"),
        ({"knockout": ["a"], "level": [1e9]}, "of 'a' is more than"),
    ],
)
def test_bad_actions(actions, message):
    with pytest.raises(ip.InfoplanError, match=message):
        ref.problem().schema.check_actions(
            {name: as_column(cells) for name, cells in actions.items()}
        )


@pytest.mark.parametrize(
    ("outcome", "message"),
    [
        (LEVELS | {"z": 1.0}, "names 'z'"),
        ({"b": 1.0, "d": 1.0}, "'c' is missing"),
        (LEVELS | {"a": 0.5}, "'a' is clamped to 0"),
        (LEVELS | {"b": np.ones(2)}, "'b' .* one finite number"),
        (LEVELS | {"b": 1e200}, "of 'b' is more than"),
    ],
)
def test_bad_outcomes(outcome, message):
    with pytest.raises(ip.InfoplanError, match=message):
        ref.problem().schema.check_outcome({"knockout": "a"}, outcome)


def test_a_clamped_gene_need_not_be_measured():
    outcome = ref.problem().schema.check_outcome(
        {"knockout": "d", "level": 0.4}, {"a": 0, "b": 1, "c": -1}
    )
    assert outcome == LEVELS
    observed, constant = ref.problem(changed(9, "c", None)).quantities.data()
    np.testing.assert_array_equal(observed["levels"], DATA[ref.GENES])
    assert constant["knockout"].values.tolist() == [""] * 8 + ["b", "c", ""]


def test_knockouts_are_each_gene_or_none():
    network = ip.GeneNetwork(["x", "y"])
    assert network.knockouts().to_dict("list") == {"knockout": [None, "x", "y"]}
    assert network.knockouts(level=-2)["level"].tolist() == [0, -2, -2]
