"""The outcomes of several runs as one long outcome, so that particles can score a whole design.

Given a particle the runs are independent, so their log densities add.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pymc_infoplan.eig.families import MAX_OUTCOMES
from pymc_infoplan.eig.pairwise import expand
from pymc_infoplan.eig.predictive import Gaussian, Linear, Nodes, Pairs, Predictive

MAX_KEPT = 2**24
"""How many log densities are kept."""


class Joint(Predictive):
    """Each of `runs` is the predictive of one action. Together they count as one."""

    def __init__(self, runs: Sequence[Predictive]) -> None:
        self.runs, self.actions = runs, 1
        self._ends = np.cumsum([run.size for run in runs])
        self.size = int(self._ends[-1])
        self.tabulated = all(run.tabulated for run in runs)
        invalid = [run.invalid for run in runs if run.invalid is not None]
        self.invalid = np.any(invalid, axis=0) if invalid else None
        self._known: dict[tuple[Predictive, int, int], dict[bytes, np.ndarray]] = {}
        self._kept = 0

    def simulate(self, sources: np.ndarray, seed: int) -> np.ndarray:
        parts = [run.simulate(sources, seed + place) for place, run in enumerate(self.runs)]
        return np.concatenate(parts, axis=2)

    def _each(self, outcomes: np.ndarray) -> Iterator[tuple[Predictive, np.ndarray]]:
        parts = map(np.ascontiguousarray, np.split(outcomes, self._ends[:-1], axis=2))
        return zip(self.runs, parts, strict=True)

    def log_density(self, outcomes: np.ndarray, particles: slice) -> np.ndarray:
        if (pairs := self.pairs(outcomes, particles)) is not None:
            return expand(pairs)
        return np.asarray(sum(self._of_run(run, x, particles) for run, x in self._each(outcomes)))

    def _of_run(self, run: Predictive, outcomes: np.ndarray, particles: slice) -> np.ndarray:
        """Counts take few values, so each is evaluated once, for all replicates and chunks."""
        width = particles.stop - particles.start
        if np.any(outcomes % 1) or self._kept + width * outcomes.shape[1] > MAX_KEPT:
            return run.log_density(outcomes, particles)
        known = self._known.setdefault((run, particles.start, particles.stop), {})
        keys = [row.tobytes() for row in outcomes[0]]
        if new := {key: place for place, key in enumerate(keys) if key not in known}:
            [values] = run.log_density(outcomes[:, list(new.values())], particles)
            known.update(zip(new, values, strict=True))
            self._kept += values.size
        return np.array([[known[key] for key in keys]])

    def pairs(self, outcomes: np.ndarray, particles: slice) -> Pairs | None:
        """Return the runs' forms as one, where they are of one kind."""
        found: list[Any] = [run.pairs(x, particles) for run, x in self._each(outcomes)]
        if all(isinstance(x, Linear) for x in found):
            statistics, natural, base = zip(*found, strict=True)
            return Linear(
                np.concatenate(statistics, axis=2), np.hstack(natural), np.asarray(sum(base))
            )
        if all(isinstance(x, Gaussian) and x.atom.max() < 0 for x in found):
            values, location, rate, constant, atom, masses = zip(*found, strict=True)
            if len({x.shape[2] for x in rate}) == 1:
                joined = np.concatenate(values, axis=2), np.hstack(location), np.hstack(rate)
                return Gaussian(*joined, np.asarray(sum(constant)), atom[0], masses[0])
        return None

    def separated(self) -> Sequence[Predictive]:
        return [part for run in self.runs for part in run.separated()]

    def named(self, outcome: np.ndarray, action: int) -> dict[str, np.ndarray]:
        parts = enumerate(zip(self.runs, np.split(outcome, self._ends[:-1]), strict=True))
        return {f"{x} {i}": v for i, (run, part) in parts for x, v in run.named(part, 0).items()}

    def nodes(self) -> Nodes | None:
        """Return every combination of the runs' nodes, if there are few."""
        found: list[Nodes] = []
        for run in self.runs:
            nodes = run.nodes()
            if nodes is None or not nodes.serves.all():
                return None
            found.append(nodes)
            if math.prod(x.log_weights.size for x in found) > 4 * MAX_OUTCOMES:
                return None
        places = np.array(list(itertools.product(*(range(x.log_weights.size) for x in found))))
        pairs = list(zip(found, places.T, strict=True))
        outcomes = np.concatenate([x.outcomes[:, i] for x, i in pairs], axis=2)
        log_weights = np.sum([x.log_weights[:, i] for x, i in pairs], axis=0)
        return Nodes(outcomes, log_weights, np.ones(1, dtype=bool))
