"""Score the first step of a sequence as any other action, before the search and after it."""

import itertools
from dataclasses import replace

import numpy as np
import pandas as pd

from pymc_infoplan.core.runs import matches, stack
from pymc_infoplan.design import batches
from pymc_infoplan.design.box import Box, Ranges
from pymc_infoplan.design.constraints import Constraints
from pymc_infoplan.design.design import Design, Method, Request
from pymc_infoplan.design.greedy import next_pick, warn_invalid, warn_saturated
from pymc_infoplan.design.racing import RACE_FROM
from pymc_infoplan.design.rules import Menu, Picks
from pymc_infoplan.design.search import Choice
from pymc_infoplan.design.tables import Table
from pymc_infoplan.design.utility import ranking_of
from pymc_infoplan.eig.estimate import concatenate
from pymc_infoplan.eig.value.stakes import Valuation

FEW = 2
"""The dimensions of a Box that the beam covers by itself, where a state is carried."""


def greedy(
    request: Request,
    candidates: Table | Box,
    has_state: bool,
    method: Method | None,
    rng: np.random.Generator,
) -> Design:
    """Return the best single action. Its score is not the plan's, so it is not warned about."""
    if has_state and isinstance(candidates, Box) and Ranges.of(candidates).dimensions <= FEW:
        region = request.rules.region(Ranges.of(candidates), ())
        corners = np.array(list(itertools.product((0.0, 1.0), repeat=region.box.dimensions)))
        candidates = region.table(np.r_[region.sample(1, rng), corners[region.allows(corners)]])
    whole = (
        Menu(candidates, request.rules) if isinstance(candidates, Table) else Ranges.of(candidates)
    )
    if isinstance(whole, Menu):
        whole.settings()  # says why, if nothing is left
    planning = batches.Planning(request, whole, method, rng)
    if not planning.is_quick():
        return batches.choose(request, candidates, method, rng)
    scores, explore = planning.greedy().first, bool(rng.random() < request.rules.first.explore)
    choice, pick = next_pick(scores, whole, request, (), explore)
    invalid = max(scorer.most_invalid for scorer in scores.scorers)
    warn_invalid(invalid, len(request.belief.particles.flat))
    found = choice.estimate.take(np.array([choice.index]))
    return Design(choice, (pick,), float(found.mi[0]), float(found.se[0]))


def scored(
    request: Request, before: Design, picks: Picks, method: Method | None, rng: np.random.Generator
) -> Design:
    """Return the design of these picks, beside the candidates that `greedy` has scored."""
    singles, first = before.singles, picks[0]
    same = np.flatnonzero(
        matches(singles.table.columns, first.action) & (singles.utility > -np.inf)
    )
    index = first.index if first.index in same else int(same[0]) if len(same) else None
    is_final = len(singles.costs) <= RACE_FROM and not singles.estimate.influence.size
    if (
        len(picks) == 1
        and index is not None
        and is_final
        and not isinstance(singles.estimate, Valuation)
    ):
        found = singles.estimate.take(np.array([index]))
        warn_saturated(picks, [found])
        figures = float(found.mi[0]), float(found.se[0]), before.method, bool(found.saturated[0])
        design = Design(singles, tuple(picks), *figures, before.gaussian_singles)
    else:
        rules = replace(
            request.rules, constraints=lambda picks: Constraints(), quotas=(), shared=()
        )
        table = Table(stack([pick.action for pick in picks]), pd.RangeIndex(len(picks)))
        rows = [replace(pick, index=place) for place, pick in enumerate(picks)]
        design = batches.evaluate(replace(request, rules=rules), table, rows, method, rng)
        if index is None:
            singles, index = _with_first(singles, design.singles, first.cost), len(singles.costs)
    first = replace(first, index=index, label=singles.table.labels[index])
    singles = replace(singles, index=index)
    return replace(
        design, singles=singles, picks=(first, *picks[1:]), gaussian_singles=before.gaussian_singles
    )


def _with_first(tried: Choice, other: Choice, cost: float) -> Choice:
    """Return the points of a Box that were tried, and the first of another choice's."""
    columns = {
        x: np.concatenate([c, other.table.columns[x][:1]]) for x, c in tried.table.columns.items()
    }
    estimate = concatenate(
        [tried.estimate.condensed(), other.estimate.take(np.arange(1)).condensed()]
    )
    table, costs = Table(columns, pd.RangeIndex(len(tried.costs) + 1)), np.append(tried.costs, cost)
    utility = np.append(tried.utility, ranking_of(estimate, costs)[-1])
    p_best = np.append(tried.p_best(), 0.0).copy
    return Choice(table, estimate, costs, utility, p_best, len(tried.costs))
