"""`data=`: columns that a model has built in become its inputs."""

import functools
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import pytest

import pymc_infoplan as ip
from pymc_infoplan.model.columns.lifting import lift_columns
from pymc_infoplan.model.experiment.inputs import data_inputs, read_input
from pymc_infoplan.model.graph.latents import constant_value
from pymc_infoplan.model.graph.snapshot import pickled, unpickled
from tests.helpers import assert_scores, conjugate, draws, fit, linear_mi, planner, rough_planner

RNG = np.random.default_rng(0)
N = 30
DATA = pd.DataFrame(
    {
        "dose": RNG.uniform(1, 9, N),
        "year": RNG.integers(1990, 2020, N),
        "site": RNG.permutation(np.resize(["west", "east", "north"], N)),
        "subject": RNG.permutation(np.resize([101, 102, 104, 109, 110], N)),
        "male": RNG.random(N) < 0.5,
        "level": RNG.permutation(np.resize([1.0, 10.0], N)),
        "note": [f"run {i}" for i in range(N)],
        "y": RNG.normal(size=N),
    }
)
NEW = pd.DataFrame(
    {
        "dose": [0.5, 4.0, 12.0],
        "year": [1980, 2001, 2030],
        "site": ["north", "west", "east"],
        "subject": [110, 101, 104],
        "male": [True, False, True],
        "level": [10.0, 1.0, 10.0],
    }
)
SITES = ["east", "north", "west"]


def z(x, like):
    return (x - like.mean()) / like.std()


def dummies(t):
    return np.column_stack([t.site == x for x in SITES[1:]]) * 1.0


STEPS = {
    "as it is": lambda t: t.dose,
    "whole": lambda t: t.year,
    "boolean": lambda t: t.male,
    "boolean, standardised": lambda t: z(t.male, DATA.male),
    "centred": lambda t: t.dose - DATA.dose.mean(),
    "standardised": lambda t: z(t.dose, DATA.dose),
    "round numbers": lambda t: (t.year - 2000) / 10,
    "whole, shifted": lambda t: t.year - 1990,
    "reversed": lambda t: 3 - 2 * t.dose,
    "single precision": lambda t: z(t.dose, DATA.dose).astype("float32"),
    "log": lambda t: np.log(t.dose),
    "log of a narrow range": lambda t: np.log(t.year),
    "log10, standardised": lambda t: z(np.log10(t.dose), np.log10(DATA.dose)),
    "log, squared": lambda t: np.log10(t.dose) ** 2,
    "log1p": lambda t: np.log1p(t.dose),
    "root": lambda t: np.sqrt(t.dose),
    "inverse": lambda t: 1 / t.dose,
    "exp": lambda t: np.exp(t.dose),
    "square": lambda t: t.dose**2,
    "standardised, cubed": lambda t: z(t.dose, DATA.dose) ** 3,
    "two values, logged": lambda t: np.log(t.level),
    "two values, standardised": lambda t: z(t.level, DATA.level),
    "indicator": lambda t: (t.site == "east") * 1,
    "dummies": dummies,
    "contrast": lambda t: t.site.map({"east": -1.0, "north": -1.0, "west": 2.0}),
    "product": lambda t: t.dose * t.year,
    "centred product": lambda t: z(t.dose, DATA.dose) * z(t.year, DATA.year),
    "log by label": lambda t: np.log(t.dose) * t.male,
    "slope by label": lambda t: t.dose * (t.site == "west"),
    "one column": lambda t: t[["dose"]],
    "matrix": lambda t: np.column_stack([np.ones(len(t)), np.log(t.dose), dummies(t), t.male]),
    "transposed": lambda t: np.array([t.dose, t.year]),
}


def model_of(values, y=DATA.y):
    values = np.asarray(values)
    with pm.Model() as model:
        mu = pm.Normal("b") * pm.Deterministic("made", pm.math.constant(values))
        mu = mu if mu.ndim == 1 else mu.sum(axis=int(values.shape[0] == len(y)))
        pm.Normal("y", mu, observed=y)
    return model


def made_for(model, data, new):
    """Return the Deterministic "made" once new rows are set in the rewritten model."""
    model = unpickled(pickled(model))
    lift_columns(model, data, {name: np.asarray(new[name]) for name in new})
    for name, x in data_inputs(model).items():
        spec = read_input(model, name, x, model.basic_RVs)
        x.set_value(spec.encode(new[name].to_numpy()).astype(x.dtype))
    return constant_value(model["made"])


@pytest.mark.parametrize("step", STEPS)
def test_new_values_pass_through_the_same_step(step):
    found = made_for(model_of(STEPS[step](DATA)), DATA, NEW)
    np.testing.assert_allclose(found, STEPS[step](NEW), 1e-5 if "single" in step else 1e-8, 1e-12)


INDEXES = {
    "sorted": lambda t: np.searchsorted(SITES, t.site),
    "by first row": lambda t: pd.Index(DATA.site.unique()).get_indexer(t.site),
    "numbers": lambda t: np.searchsorted([101, 102, 104, 109, 110], t.subject),
    "with gaps": lambda t: t.subject - 101,
    "boolean": lambda t: t.male * 1,
    "nested": lambda t: (t.subject > 103) * 1,
}


@pytest.mark.parametrize("kind", INDEXES)
def test_labels_get_the_models_own_codes(kind):
    with pm.Model() as model:
        made = pm.Deterministic("made", pm.math.constant(np.arange(10) ** 2)[INDEXES[kind](DATA)])
        pm.Normal("y", made * pm.Normal("b"), observed=DATA.y)
    np.testing.assert_array_equal(made_for(model, DATA, NEW), np.array(INDEXES[kind](NEW)) ** 2)


def test_a_column_of_positions_is_not_taken_for_labels_that_are_numbers():
    data = DATA.assign(day=np.arange(N) % 3)
    with pm.Model(coords={"days": [1, 2, 3]}) as model:
        value = pm.Deterministic("value", pm.math.constant([10, 20, 30]), dims="days")
        made = pm.Deterministic("made", value[data.day.to_numpy()])
        pm.Normal("y", made * pm.Normal("b"), observed=DATA.y)
    assert made_for(model, data, pd.DataFrame({"day": [2, 0]})).tolist() == [30, 10]


def test_a_stored_form_of_a_column_gives_way_to_the_action():
    stored = DATA.assign(dose_z=z(DATA.dose, DATA.dose))
    model, expected = model_of(stored.dose_z), z(NEW.dose, DATA.dose)
    np.testing.assert_allclose(made_for(model, stored, NEW[["dose"]]), expected)
    np.testing.assert_allclose(
        made_for(model, stored, pd.DataFrame({"dose_z": expected})), expected
    )


SINE = np.sin(DATA.dose)
REFUSED = {
    "unknown step": (SINE, DATA, r"array of shape \(30,\) in 'made'.*no column of data"),
    "one column of a matrix": (np.c_[DATA.dose, SINE], DATA, r"Column 1 of .* shape \(30, 2\)"),
    "a sum": (DATA.dose + DATA.year, DATA, "no column of data"),
    "a threshold": (DATA.dose > 4, DATA, "no column of data"),
    "clipped": (DATA.dose.clip(2, 8), DATA, "no column of data"),
    "another order": (DATA.dose, DATA[::-1], "in the model's order"),
    "other rows": (DATA.dose, DATA[:20], r"data has 20 rows, but 'y' has shape \(30,\)"),
    "two columns, and neither an action": (
        DATA.year,
        DATA.assign(time=DATA.year),
        "equally well by 'year', 'time'",
    ),
    "one value": (np.full(N, np.log(5)), DATA.assign(dose=5.0), "'dose' is 5.0 in every row"),
    "missing values": (DATA.dose, DATA.assign(dose=DATA.dose.shift()), "missing values"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_the_table_does_not_settle_is_refused(case):
    values, data, message = REFUSED[case]
    with pytest.raises(ip.ModelError, match=message):
        planner(model_of(values), NEW[["dose", "site"]], data=data)


@pytest.mark.parametrize(
    ("values", "actions", "options", "message"),
    [
        (z(DATA.level, DATA.level), {"level": [5]}, {}, "labels .* shows that only for these"),
        (dummies(DATA), {"site": [0]}, {}, "expected one of the labels"),
        (DATA.dose, {"dose": [1], "year": [2000]}, {}, "does not use the action 'year'"),
        (DATA[["dose", "year"]], {"dose": [1]}, {}, "also depends on 'year'"),
        (DATA.dose, ip.Rows("y", again=True), {}, "ip.Rows cannot be used with data="),
        (DATA.dose, {"dose": [1]}, {"likelihood": print}, "likelihood= cannot be used with data="),
        (DATA.dose, {"dose": [1]}, {"data": DATA.to_numpy()}, "expected the pandas DataFrame"),
        (DATA.dose, {"dose": [1]}, {"data": DATA[:1]}, "at least 2"),
        (DATA.dose, {"dose": [1]}, {"data": None}, "data=table"),
    ],
)
def test_bad_actions_and_options_are_named(values, actions, options, message):
    with pytest.raises(ip.InfoplanError, match=message):
        planner(model_of(values), actions, **{"data": DATA, **options})


SIGNS = pd.DataFrame({"a": np.resize([-1.0, 1.0], N), "b": DATA.dose})


def test_a_table_in_another_order_is_refused():
    data = SIGNS.assign(gain=DATA.dose)
    model = model_of(data.a[::-1].to_numpy(), np.log(data.gain[::-1].to_numpy()))
    with pytest.raises(ip.ModelError, match="in another order than the column"):
        planner(model, {"a": [1.0]}, data=data)


def test_an_outcome_on_another_scale_than_its_column_is_warned_of():
    with pytest.warns(ip.InfoplanWarning, match="observes 'y' on another scale"):
        made_for(model_of(DATA.dose, z(DATA.y, DATA.y)), DATA, NEW)


def design(t, sites=SITES):
    return np.column_stack([z(np.log(t.dose), np.log(DATA.dose)), *(t.site == x for x in sites)])


def trial_model():
    """The names of the columns are taken, by a latent and by a dimension."""
    with pm.Model(coords={"site": SITES, "obs": DATA.index}) as model:
        where = pm.Data("where", pd.Categorical(DATA.site).codes, dims="obs")
        mu = pm.Normal("dose") * design(DATA)[:, 0] + pm.Normal("effect", dims="site")[where]
        pm.Normal("y", mu, 1, observed=DATA.y, dims="obs")
    return model


@functools.cache
def trial():
    mean, covariance = conjugate(np.eye(4), design(DATA), DATA.y)
    theta = np.random.default_rng(1).multivariate_normal(mean, covariance, 2000)
    idata = fit({"site": SITES}, {"effect": ["site"]}, dose=theta[:, 0], effect=theta[:, 1:])
    stored = DATA.assign(code=pd.Categorical(DATA.site).codes)
    actions = ip.grid(dose=[0.5, 12], site=SITES)
    with pytest.warns(ip.InfoplanWarning, match="outside the table: dose is 12"):
        return planner(trial_model(), actions, data=stored, idata=idata, draws=500)


def assert_conjugate(study, rows, sites=SITES):
    mean, covariance = conjugate(np.eye(1 + len(sites)), design(rows, sites), rows.y)
    theta = np.column_stack([draws(study, "dose"), draws(study, "effect")])
    np.testing.assert_array_less(np.abs(theta.mean(0) - mean), 0.15 * np.diag(covariance) ** 0.5)
    plan = study.ask()
    assert_scores(plan, linear_mi(covariance, design(plan.candidates, sites)), 0.02)


def test_a_study_follows_the_closed_form_through_new_levels_and_a_file(tmp_path):
    study = trial().copy()
    assert study.matched[["column", "shape", "used_in"]].to_numpy().tolist() == [
        ["dose", (30,), "y"],
        ["site", (30,), "where"],
    ]
    assert study.matched["step"].str.match(r"\(log\(dose\) - |codes of site").all()
    assert_conjugate(study, DATA)
    study.add_levels(site=["south"])
    told = pd.DataFrame({"dose": [20.0, 0.3], "site": ["south", "east"], "y": [2.0, -1.0]})
    study.tell(told)
    study.save(tmp_path / "study.nc")
    resumed = ip.Planner.load(tmp_path / "study.nc", trial_model())
    with pytest.warns(ip.InfoplanWarning, match="outside the table"):
        assert_conjugate(resumed, pd.concat([DATA, told]), [*SITES, "south"])
    pd.testing.assert_frame_equal(resumed.ask().scores, study.ask().scores)


def test_rivals_are_each_traced_and_may_leave_a_column_out():
    rivals = ip.compare_models({"a": model_of(DATA.dose), "b": model_of(DATA.dose * DATA.male)})
    study = rough_planner(rivals, NEW[["dose", "male"]], data=DATA)
    assert study.matched[["column", "step", "used_in"]].to_numpy().tolist() == [
        ["dose", "dose", "a::made"],
        ["dose", "dose * male", "b::made"],
        ["male", "dose * male", "b::made"],
    ]


def test_a_study_with_data_from_an_earlier_release_goes_on():
    """The file must never be written again."""
    path = Path(__file__).parents[1] / "study" / "saved" / "format2-data.nc"
    study = ip.Planner.load(path, trial_model(), autosave=False)
    assert study.history[["dose", "site", "y"]].to_numpy().tolist() == [[12.0, "east", 0.5]]
    theta = np.column_stack([draws(study, "dose"), draws(study, "effect")])
    with pytest.warns(ip.InfoplanWarning, match="outside the table"):
        found = study.predict(NEW[["dose", "site"]]).to_numpy().reshape(-1, 3)
    np.testing.assert_allclose(found, theta @ design(NEW).T)
