"""Find the best sequence under one valuer: search widely, value the leaders again, and refine.

A sequence's utility is its value in the light of its total cost, as the objective says.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from pymc_infoplan.core.progress import progress
from pymc_infoplan.criteria.objective import Objective
from pymc_infoplan.search.ahead.beam import EARLY, Beam, Sequences
from pymc_infoplan.search.ahead.branches import Branches, Step
from pymc_infoplan.search.ahead.paths import Paths
from pymc_infoplan.search.ahead.proposals import features
from pymc_infoplan.space.rules import dead_end
from pymc_infoplan.valuation.sequences import SequenceValuer, Totals

FINALISTS = 6
SCALES = (0.08, 0.02, 0.005)
"""A sequence is refined within these shares of the range, one after another."""
MAX_CALLS = 96
"""For how many sequences the user's functions are called at each step."""

Found = tuple[Sequences, Totals]
"""One sequence, and its totals (1, steps)."""


@dataclass(frozen=True)
class Effort:
    """A rough valuer, how many sequences it can hold and try at a step, and a finer valuer."""

    rough: SequenceValuer
    width: int
    children: int
    fine: SequenceValuer | None = None


@dataclass(frozen=True, eq=False)
class Search:
    """`first` is the first step, if that is not to be chosen."""

    branches: Branches
    paths: Paths
    horizon: int
    objective: Objective
    first: Step | None
    progressbar: bool

    def best(self, effort: Effort) -> Found:
        branches, count = self.branches, self.branches.proposals.count
        each = int(min(count, self._branching(effort.children)))
        most = min(effort.width, MAX_CALLS) if branches.one_by_one else effort.width
        width = int(np.clip(effort.children // each, 4, most))
        beam = Beam(branches, self.paths, effort.rough, width, each, self.objective)
        best, totals = self._decided(self._ends(beam), effort)
        for scale in SCALES if count > each and effort.fine else ():
            if branches.proposals.is_corner(best.steps[0].pick(0).action):
                break
            near = replace(beam, branches=branches.near(best.picks(), scale), each=max(each, 16))
            near = replace(near, width=max(width * each // near.each // 2, 4))
            before = totals.value[0, -1] / best.costs[0]
            best, totals = self._decided([best, *self._ends(near)], effort)
            if self.paths.need_outcomes and totals.value[0, -1] / best.costs[0] < 1.01 * before:
                break  # the next outcome will change the rest of the sequence by more
        return best, totals

    def _branching(self, children: int) -> int:
        """Return how many actions are tried after each sequence."""
        branches = self.branches
        if not self.paths.carries:
            return max(int(np.sqrt(2 * children)), 2 * self.horizon)
        corners = branches.proposals.corners
        if corners is None or branches.rules.first.ordering:
            return max(children // 12, 8)
        return int(corners + (1 if self.paths.need_outcomes and not branches.one_by_one else 20))

    def cut(self, whole: Sequences, effort: Effort) -> Found:
        """Return a given sequence, up to where it is best to stop."""
        totals = whole.valued(effort.fine or effort.rough)
        steps = len(whole.steps)
        if self.objective.may_stop:
            costs = np.cumsum([step.costs[0] for step in whole.steps])
            least = self.branches.rules.size
            steps = least + int(np.argmax(self.objective.net(totals.value[0], costs)[least - 1 :]))
        totals = totals.mapped(lambda x: x[:, :steps])
        return Sequences(whole.steps[:steps], totals.value), totals

    def _ends(self, beam: Beam) -> list[Sequences]:
        """Return the sequences that are complete. For a decision, any may stop where it is."""
        rules, found, longest = self.branches.rules, [], 0
        with progress("Looking ahead", self.horizon, self.progressbar) as advance:
            for sequences, ended in beam.grow(self.horizon, self.first):
                longest = len(sequences.steps)
                if longest >= rules.size and (ended := ended | self.objective.may_stop).any():
                    found.append(sequences.take(np.flatnonzero(ended)))
                advance(1)
        if not found and beam.branches is self.branches:
            raise dead_end(rules, longest)
        return found

    def _utilities(self, groups: Sequence[Sequences], floor: np.ndarray | float) -> np.ndarray:
        """Return the utility of each sequence of each group, in one array.

        One that ends early, as a budget makes it, must not win by that. So it is charged as the
        best that does not end early, or else as the dearest.
        """
        worth = np.concatenate([group.worth for group in groups])
        costs = np.concatenate([group.costs for group in groups])
        floor, objective = np.broadcast_to(floor, worth.shape), self.objective
        if objective.may_stop:
            return objective.net(worth, costs)
        outlook = self.branches.outlook
        worth = worth + outlook.earlier_value
        costs = costs + outlook.earlier_cost
        whole = np.concatenate([[len(x.steps) == self.horizon] * len(x.scores) for x in groups])
        plain = objective.weighed(worth, floor, costs, costs.max())
        usual = costs[whole][np.argmax(plain[whole])] if whole.any() else costs.max()
        costs = np.where(whole, costs, np.maximum(costs, usual) + EARLY * costs)
        return objective.weighed(worth, floor, costs, costs.max())

    def _decided(self, groups: list[Sequences], effort: Effort) -> Found:
        """Value the leaders again. A new first action counts for more than a variant of another."""
        members = np.array([(i, j) for i, x in enumerate(groups) for j in range(len(x.scores))])
        order = np.argsort(-self._utilities(groups, 0.0), kind="stable")
        firsts = [group.steps[0].first_paths() for group in groups]
        points = features({x: np.concatenate([y[x] for y in firsts]) for x in firsts[0]})
        starts = pd.Series(np.unique(points[order], axis=0, return_inverse=True)[1].ravel())
        delays = 16 * starts.groupby(starts).cumcount().to_numpy()
        order = order[np.argsort(np.arange(len(order)) + delays, kind="stable")]
        leaders = order[: FINALISTS if effort.fine else 1]
        if len(groups) > 1 and len(groups[0].scores) == 1 and effort.fine:
            leaders = np.union1d(leaders, 0)  # it may be the best so far, which was valued finely
        finalists, totals = [], []
        for place, own in pd.Series(members[leaders, 1]).groupby(members[leaders, 0]):
            some = groups[int(place)].take(own.to_numpy())
            totals.append(some.valued(effort.fine or effort.rough))
            finalists.append(replace(some, scores=totals[-1].value))
        floor = np.concatenate([found.floor[:, -1] for found in totals])
        places = [(i, np.array([j])) for i, x in enumerate(finalists) for j in range(len(x.scores))]
        group, row = places[int(np.argmax(self._utilities(finalists, floor)))]
        return finalists[group].take(row), totals[group].mapped(lambda values: values[row])
