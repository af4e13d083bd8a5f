"""What a refusal can offer in place of the route that the user took."""

import pymc as pm

from pymc_infoplan.errors import ModelError
from pymc_infoplan.problem import Setup

TABLE = """If the model was built from the columns of a table, give that table:

    ip.Planner(model, {"x": [...]}, data=table)"""

RECORDED = """If the pm.Data only records an input, and the model uses the array that it was made \
from, you can leave the model as it is. Give the table of such arrays:

    ip.Planner(model, {"x": [...]}, data=table)"""

FUNCTION = """You can leave the model as it is, and say how a new measurement arises:

    ip.Planner(model, {"x": [...]}, likelihood=lambda m, x: pm.Normal.dist(m["b"] * x, 1))"""

ROWS = """Or choose among the rows that the model already has:

    ip.Planner(model, ip.Rows("y", again=True))  # without again=, rows that are not yet measured"""


def other_routes(setup: Setup, has_table: bool) -> str:
    """Return the ways to say what an action is that have not been tried."""
    by_data = setup.likelihood is None and setup.rows is None
    routes = [
        (TABLE, by_data and not has_table),
        (FUNCTION, setup.likelihood is None),
        (ROWS, setup.rows is None),
    ]
    return "".join(f"\n\n{text}" for text, untried in routes if untried)


def failure(model: pm.Model, setup: Setup, has_table: bool) -> ModelError:
    """Return the refusal for a fault that nothing foresaw, whose exception is left as its cause."""
    try:
        model.compile_logp(mode="FAST_COMPILE")(model.initial_point(random_seed=0))
    except Exception:  # each operation has its own way to fail
        return ModelError(
            "PyMC itself cannot evaluate this model at its initial point, so pm.sample would fail "
            "too. Call model.debug() to see where, and check the shapes of its data."
        )
    return ModelError(
        "PyMC can evaluate this model, but it is written in a way that this library cannot rebuild "
        "for new measurements. Please report it, with the traceback above."
        + other_routes(setup, has_table)
    )
