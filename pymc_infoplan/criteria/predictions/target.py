"""The target `ip.Predictions`, and the reading of inputs at which to predict."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.stats import qmc

from pymc_infoplan.core.combinations import Feature, Features, present
from pymc_infoplan.core.labels import aligned, as_series, check_order
from pymc_infoplan.core.runs import MEASURE, RESERVED, Columns, action_at, by_measure, length, take
from pymc_infoplan.core.values.rows import ROW
from pymc_infoplan.criteria.aim import Aim
from pymc_infoplan.criteria.predictions.information import MAX_INPUTS, PredictiveInformation
from pymc_infoplan.criteria.predictions.inputs import Inputs
from pymc_infoplan.errors import ActionError, InfoplanError, OptionError, is_number, listed
from pymc_infoplan.problem import Problem, Schema
from pymc_infoplan.space.box import Box, Ranges, carries_of
from pymc_infoplan.space.quotas import first_rows
from pymc_infoplan.space.tables import Table, check_count, grid, read_table


class Predictions(Aim):
    """A target: learn to predict the outcome at some inputs.

    An action's `mi` is the weighted mean, over the inputs, of the information that its outcome
    gives about a new outcome there.

    Parameters
    ----------
    inputs
        A table of actions, or a `Box`, over which they are spread evenly. Default: the planner's
        own candidates. If they leave out an index, such as the plot, each is taken at all the
        values that the candidates have.
    weights
        How much each row of the table matters. Only their ratios count.
    threshold
        Learn only on which side of this number the outcome's mean lies, at each input.
    outcome
        Which of several outcomes to predict. Default: what each input measures.

    Examples
    --------
    >>> far = ip.Predictions({"x": [3.0, 4.0]}, weights=[3, 1])
    >>> planner.ask(target=far).action
    {'x': 2.0}
    """

    def __init__(
        self,
        inputs: Mapping[str, Any] | pd.DataFrame | Box | None = None,
        *,
        weights: ArrayLike | None = None,
        threshold: float | None = None,
        outcome: str | None = None,
    ) -> None:
        if threshold is not None and not (is_number(threshold) and np.isfinite(threshold)):
            raise OptionError(f"threshold must be a finite number; got {threshold!r}.")
        if outcome is not None and not isinstance(outcome, str):
            raise OptionError(f"outcome must be the name of one outcome; got {outcome!r}.")
        self._inputs = None if inputs is None else read_inputs(inputs, "ip.Predictions")
        self._weights = None if weights is None else read_weights(weights, "input")
        self._threshold, self._outcome = threshold and float(threshold), outcome
        if self._inputs is not None:
            self._shares(self._inputs)

    def __repr__(self) -> str:
        inputs, weights = self._inputs, self._weights
        parts = [f"{len(inputs.labels):,} inputs"] if isinstance(inputs, Table) else []
        parts += [repr(inputs)] * isinstance(inputs, Box) + ["weighted"] * (weights is not None)
        given = {"threshold": self._threshold, "outcome": self._outcome}
        parts += [f"{name}={value!r}" for name, value in given.items() if value is not None]
        return f"Predictions({', '.join(parts)})"

    def _arguments(self) -> Mapping[str, Any]:
        options = {"weights": self._weights, "threshold": self._threshold, "outcome": self._outcome}
        return {"inputs": self._inputs, **options}

    def _where(self) -> str:
        if isinstance(self._inputs, Table):
            return f"at {len(self._inputs.labels):,} given inputs"
        return "at the candidates" if self._inputs is None else f"over {self._inputs!r}"

    def _question(self, problem: Problem) -> str:
        subject = self._outcome or ", ".join(problem.schema.outcome_names)
        if self._threshold is not None:
            subject = f"whether the mean of {subject} is above {self._threshold:g}"
        return f"Which runs would help most to predict {subject} {self._where()}?"

    def _predictions(self) -> Aim:
        return self

    def _shares(self, inputs: Table | Box) -> np.ndarray:
        """Return the weights, in the inputs' order and summing to one."""
        if self._weights is None:
            count = MAX_INPUTS if isinstance(inputs, Box) else len(inputs.labels)
            return np.full(count, 1 / count)
        if isinstance(inputs, Box):
            raise OptionError("weights need a table of inputs. A Box weights all its points alike.")
        weights = aligned(self._weights, inputs.labels_for(self._weights), "weights")
        if len(weights) != len(inputs.labels):
            raise OptionError(
                f"There are {len(weights)} weights for {len(inputs.labels)} inputs; expected one "
                "for each." + " Give ip.Predictions its own inputs." * (self._inputs is None)
            )
        weights = weights / weights.max()
        return np.asarray(weights / weights.sum())

    def _features(self) -> Features:
        own = {
            Feature.PREDICTIONS_AT_CANDIDATES: self._inputs is None,
            Feature.THRESHOLD: self._threshold is not None,
        }
        return present(own) | {Feature.PREDICTIONS}

    def _criterion(self, problem: Problem, candidates: Table | Box) -> PredictiveInformation:
        given = candidates if self._inputs is None else self._inputs
        (columns, weights), threshold = weighted_inputs(self, problem, candidates), self._threshold
        if threshold is not None:
            for kind in by_measure(columns):
                name = only_outcome(problem, take(columns, kind), "A threshold")
                shape = problem.schema.outcome_shape(action_at(columns, kind[0]), name)
                if np.prod(shape) > 1:
                    raise OptionError(
                        f"A threshold needs an outcome of one number, and {name!r} has the shape "
                        f"{shape}. Give inputs of one row each, or leave threshold out."
                    )
        return PredictiveInformation(Inputs(columns, weights, threshold, isinstance(given, Box)))


def weighted_inputs(
    target: Predictions, problem: Problem, candidates: Table | Box
) -> tuple[Columns, np.ndarray]:
    """Return a target's checked inputs that have any weight, and their weights."""
    given = candidates if target._inputs is None else target._inputs
    if carried := carries_of(given):
        raise OptionError(
            f"ip.Predictions needs the values of {listed(carried)} at which predictions are "
            "wanted, and a Carry gives none. Pass it inputs that have them, as a table or a Box."
        )
    weights = target._shares(given)
    levels = _levels_left_out(problem, given, candidates)
    columns = checked_inputs(problem, given, target._outcome, "ip.Predictions", levels)
    if levels:
        weights = np.repeat(weights / length(levels), length(levels))
    return take(columns, weights > 0), weights[weights > 0]


def left_out(target: Aim | None, candidates: Columns) -> list[str]:
    """Return the candidates' inputs over which a target's predictions are averaged, if any."""
    inputs = target._inputs if isinstance(target, Predictions) else None
    return [] if inputs is None else _lacking(inputs, candidates)


def _lacking(inputs: Table | Box, candidates: Columns) -> list[str]:
    given = inputs.columns if isinstance(inputs, Table) else Ranges.of(inputs).names
    return [name for name in candidates if name not in (*given, MEASURE, ROW)]


def _levels_left_out(problem: Problem, inputs: Table | Box, candidates: Table | Box) -> Columns:
    """Return the candidates' distinct values of the indices that the inputs lack."""
    example = (
        candidates.columns if isinstance(candidates, Table) else Ranges.of(candidates).example()
    )
    lacking = _lacking(inputs, example)
    names = [name for name in lacking if _is_index(problem.schema, take(example, slice(1)), name)]
    if not names:
        return {}
    if isinstance(candidates, Box):
        choices = Ranges.of(candidates).choices
        return read_table(
            grid(**{name: choices[name] for name in names if name in choices})
        ).columns
    first = first_rows(example, names)
    return {name: example[name][first] for name in names}


def _is_index(schema: Schema, action: Columns, name: str) -> bool:
    """An index has labels, or takes whole numbers up to the length of what it indexes."""
    if action[name].ndim > 1 or action[name].dtype.kind not in "iu":
        return action[name].ndim == 1 and bool(len(schema.labels_of(name)))
    try:
        schema.check_actions(action | {name: np.array([2**31 - 1])})
    except ActionError:
        return True
    return False


def read_weights(given: Any, item: str) -> np.ndarray | pd.Series:
    """Check the argument `weights`, which has one for each `item`."""
    given = as_series(given)
    try:
        weights = np.array(given, dtype=float)
    except (TypeError, ValueError):
        raise OptionError(f"weights must be numbers, one for each {item}; got {given!r}.") from None
    if weights.ndim != 1 or not weights.size:
        raise OptionError(f"weights has the shape {weights.shape}; expected one for each {item}.")
    if (wrong := ~(np.isfinite(weights) & (weights >= 0))).any():
        raise OptionError(f"weights must be finite and not negative; got {listed(weights[wrong])}.")
    if not weights.any():
        raise OptionError("All the weights are zero, so nothing would matter.")
    return pd.Series(weights, given.index.copy()) if isinstance(given, pd.Series) else weights


def read_inputs(inputs: Any, user: str) -> Table | Box:
    """Read a table or a Box, for the function that is called `user`."""
    if isinstance(inputs, Table | Box):
        return copy.deepcopy(inputs)
    if not isinstance(inputs, Mapping | pd.DataFrame):
        raise ActionError(
            f"The inputs of {user} are a {type(inputs).__name__}; expected a table of actions, "
            "such as {'dose': [1, 2]}, a DataFrame or ip.grid."
        )
    try:
        return read_table(inputs, [name for name in RESERVED if name != ROW])
    except ActionError as error:
        raise ActionError(f"The inputs of {user} are not a table of actions. {error}") from None


def checked_inputs(
    problem: Problem, inputs: Table | Box, outcome: Any, user: str, levels: Columns | None = None
) -> Columns:
    """Return checked actions that measure `outcome`, if it is given. A Box gives Sobol points.

    Each input comes once with each of the `levels`.
    """
    schema = problem.schema
    if outcome is not None and outcome not in schema.outcome_names:
        raise OptionError(
            f"outcome is {outcome!r}; expected one of {listed(schema.outcome_names)}."
        )
    if isinstance(inputs, Box):
        box = Ranges.of(inputs)
        unit = qmc.Sobol(box.dimensions, rng=0).random(MAX_INPUTS)
        columns, inner = box.at(box.spread(unit)), box.inner
    else:
        columns, inner = inputs.columns, dict(inputs.inner)
    if levels:
        check_count(length(columns) * length(levels))
        own, added = np.indices((length(columns), length(levels))).reshape(2, -1)
        columns = take(columns, own) | take(levels, added)
    if outcome is not None and len(schema.outcome_names) > 1:
        columns = columns | {MEASURE: np.full(length(columns), outcome, dtype=object)}
    try:
        for name, axes in inner.items():
            check_order(f"The action {name!r}", axes, schema.coords, ActionError)
        return schema.check_actions(columns)
    except InfoplanError as error:
        raise type(error)(f"The inputs of {user} do not fit the model. {error}") from None


def only_outcome(problem: Problem, actions: Columns, user: str) -> str:
    """Return the one outcome that the actions measure."""
    names = list(dict.fromkeys(actions.get(MEASURE, problem.schema.outcome_names)))
    if len(names) > 1:
        raise OptionError(f"{user} concerns one outcome. Name one of {listed(names)} in outcome=.")
    return str(names[0])
