"""Settle a study's discrepancy, for the inputs at which it predicts and those that it measures."""

from dataclasses import replace
from typing import Any, cast

from pymc_infoplan.capabilities import (
    TakesDiscrepancy,
)
from pymc_infoplan.criteria.aim import predictions_in
from pymc_infoplan.criteria.predictions.target import Predictions, weighted_inputs
from pymc_infoplan.study.options import Specification


def with_bases(spec: Specification, model: Any) -> Specification:
    """Return the specification with the bases that its option `discrepancy` comes to."""
    plain = replace(spec, setup=replace(spec.setup, bases=()))
    if spec.discrepancy is None:
        return plain
    problem = plain.wrap(model, None)
    candidates = plain.checked_candidates(problem)
    target = cast(Predictions, predictions_in(spec.target) or Predictions())
    others, _ = weighted_inputs(Predictions(), problem, candidates)
    inputs, weights = weighted_inputs(target, problem, candidates)
    assert isinstance(problem, TakesDiscrepancy)
    bases = problem.bases(spec.discrepancy, inputs, weights, others)
    spec = replace(spec, setup=replace(spec.setup, bases=bases))
    spec.check_target()
    return spec
