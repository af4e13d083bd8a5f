"""Value many sequences of runs at once, one step after another.

A sequence is valued as a batch whose later runs do not react to the earlier outcomes. That is a
lower bound on what it gives when it is planned again after each. A valuer holds an entry for each
sequence so far, and says what each of some actions would bring it to.

    `Linearised`    adds Fisher matrices; for any goal that has a Gaussian approximation
    `Reweighted`    multiplies likelihoods on fixed particles; for a few nats about all latents
    `Fantasised`    calls the goal's own scorer on fantasy posteriors; for any goal, and slow
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from pymc_infoplan.core.runs import Columns, action_at, by_measure, length, stack, take
from pymc_infoplan.design.design import Request
from pymc_infoplan.design.fantasies import Fantasies
from pymc_infoplan.eig.estimator import simulated
from pymc_infoplan.eig.value.stakes import Valuation
from pymc_infoplan.goals.decision import ValueOfInformation
from pymc_infoplan.goals.gaussian import SIGNS, Covariances
from pymc_infoplan.posterior.gaussian import MAX_INVALID

BLOCK = 2**19
"""About how many pairs of an outcome and a particle are held at once."""


@dataclass(frozen=True)
class Totals:
    """What sequences add to the pending runs. All fields have one shape."""

    score: np.ndarray
    """The information; for a decision, the value."""
    se: np.ndarray
    floor: np.ndarray
    """The highest score that noise could give."""
    saturation: np.ndarray
    mi: np.ndarray

    def mapped(self, function: Callable[[np.ndarray], np.ndarray]) -> "Totals":
        return Totals(*(function(getattr(self, field.name)) for field in fields(self)))

    @staticmethod
    def stacked(steps: Sequence["Totals"]) -> "Totals":
        """Return the totals after each step along a new last axis."""
        names = [field.name for field in fields(Totals)]
        return Totals(*(np.stack([getattr(x, name) for x in steps], axis=-1) for name in names))


Advance = Callable[[np.ndarray, np.ndarray], "Valuer"]
"""Takes the rows and the columns of some children, and gives a valuer with an entry for each."""


class Valuer(ABC):
    """Holds W entries. It starts with one, for the pending runs."""

    @abstractmethod
    def step(
        self, entries: np.ndarray, actions: Columns, which: np.ndarray
    ) -> tuple[np.ndarray, Advance]:
        """Return the scores (n, K) if `entries` (n,) go on with the actions at `which` (n, K).

        A score is -inf where the model predicts nothing.
        """

    @abstractmethod
    def totals(self) -> Totals:
        """Return the totals (W,)."""

    def after(self, entries: np.ndarray, actions: Columns) -> "Valuer":
        """Return the valuer in which each of these entries has gone on with its own action."""
        places = np.arange(len(entries))
        return self.step(entries, actions, places[:, None])[1](places, 0 * places)

    def along(self, steps: Sequence[Columns]) -> Totals:
        """Return the totals (W, steps) of W sequences that follow the one entry."""
        valuer, found, entries = self, [], np.arange(length(steps[0]))
        for depth, actions in enumerate(steps):
            valuer = valuer.after(entries if depth else 0 * entries, actions)
            found.append(valuer.totals())
        return Totals.stacked(found)


@dataclass(frozen=True, eq=False)
class Linearised(Valuer):
    """The entries' covariances lie side by side, as if they were more draws."""

    covariances: Covariances
    roots: np.ndarray
    """(H, W, S, D, D)."""
    gains: np.ndarray
    """(H, W, S)."""

    @classmethod
    def of(cls, covariances: Covariances) -> "Linearised":
        roots = covariances.roots[:, None]
        return cls(covariances, roots, np.zeros(roots.shape[:3]))

    def _scores(self) -> np.ndarray:
        return np.asarray(np.tensordot(SIGNS[: len(self.gains)], self.gains, 1))

    def step(
        self, entries: np.ndarray, actions: Columns, which: np.ndarray
    ) -> tuple[np.ndarray, Advance]:
        rows, draws = self.covariances.rows(actions), self.roots.shape[2]

        def paired(entries: np.ndarray, which: np.ndarray) -> tuple[Covariances, np.ndarray]:
            own = np.moveaxis(rows[..., which], 3, 0).reshape(-1, *rows.shape[1:3], which.shape[1])
            return self.covariances.side_by_side(self.roots[:, entries]), own

        def advance(parents: np.ndarray, places: np.ndarray) -> Valuer:
            before, own = paired(entries[parents], which[parents, places, None])
            later, gains = before.after_rows(own)
            roots = later.roots.reshape(-1, len(parents), *self.roots.shape[2:])
            gains = self.gains[:, entries[parents]] + gains.reshape(roots.shape[:3])
            return Linearised(self.covariances, roots, gains)

        covariances, own = paired(entries, which)
        gains = covariances.each(own).reshape(len(entries), draws, -1).mean(axis=1)
        return self._scores().mean(axis=1)[entries, None] + gains, advance

    def along(self, steps: Sequence[Columns]) -> Totals:
        """The actions are all known, so one call of the model serves."""
        count, (kinds, _, draws, size, _) = length(steps[0]), self.roots.shape
        rows = self.covariances.rows({x: np.concatenate([y[x] for y in steps]) for x in steps[0]})
        rows = np.moveaxis(rows, 3, 0).reshape(len(steps), count * draws, size, -1)
        later, gains = self.covariances.side_by_side(self.roots.repeat(count, axis=1)), []
        for own in rows:
            later, more = later.after_rows(own)
            gains.append(more.reshape(kinds, count, 1, draws))
        sums = np.concatenate(gains, axis=2).cumsum(axis=2).reshape(kinds, -1, draws)
        return replace(self, gains=sums).totals().mapped(lambda x: x.reshape(count, -1))

    def totals(self) -> Totals:
        found = self.covariances.estimate(self.gains.mT)
        return Totals(found.mi, found.se, found.floor, found.saturation, found.mi)


@dataclass(frozen=True, eq=False)
class Reweighted(Valuer):
    """The first M of N particles each simulate a study, whose outcomes reweight them all.

    The information is the mean divergence of those weights from equal ones. It cannot pass log N.
    """

    request: Request
    points: np.ndarray
    logs: np.ndarray
    """(W, M, N): log weights, less that of the particle that produced the outcomes."""
    depth: int = 0
    known: np.ndarray | float = 0.0
    """(M,): the divergences that the pending runs leave."""

    @classmethod
    def of(cls, request: Request, outcomes: int, count: int, seed: int) -> "Reweighted":
        particles, rng = request.belief.particles, np.random.default_rng([request.seed, seed])
        points = np.asfortranarray(particles.shuffled(rng, count))
        valuer: Any = cls(request, points, np.zeros((1, outcomes, count), np.float32))
        for action in request.pending:
            valuer = valuer.after(np.zeros(1, int), stack([action]))
        return replace(valuer, known=_divergences(valuer.logs)[0][0])

    def _ratios(self, actions: Columns) -> tuple[np.ndarray, np.ndarray]:
        """Return log likelihood ratios (A, M, N), and which actions the model can predict."""
        belief, (outcomes, count) = self.request.belief, self.logs.shape[1:]
        sources, seed = np.arange(outcomes), self.request.seed + 1 + self.depth
        ratios = np.empty((length(actions), outcomes, count), np.float32)
        valid = np.ones(len(ratios), dtype=bool)
        for kind in by_measure(actions):
            for index in np.array_split(
                kind, min(len(kind), -(-len(kind) * ratios[0].size // BLOCK))
            ):
                predictive = belief.problem.predict(self.points, (), take(actions, index))
                logp = predictive.log_density(simulated(predictive, sources, seed), slice(0, count))
                with np.errstate(invalid="ignore"):
                    logp = logp - logp[:, sources, sources, None]
                ratios[index] = np.fmin(np.fmax(logp, -1e4), 1e4)
                if predictive.invalid is not None:
                    valid[index] = predictive.invalid.mean(axis=1) <= MAX_INVALID
        return ratios, valid

    def step(
        self, entries: np.ndarray, actions: Columns, which: np.ndarray
    ) -> tuple[np.ndarray, Advance]:
        ratios, valid = self._ratios(actions)

        def advance(parents: np.ndarray, places: np.ndarray) -> Valuer:
            logs = self.logs[entries[parents]] + ratios[which[parents, places]]
            return replace(self, logs=logs, depth=self.depth + 1)

        scores = np.empty(which.shape)
        for row, entry in enumerate(entries):
            used, places = np.unique(which[row], return_inverse=True)
            found = _divergences(self.logs[entry] + ratios[used])[0] - self.known
            scores[row] = found.mean(axis=1)[places]
        return np.where(valid[which], scores, -np.inf), advance

    def totals(self) -> Totals:
        divergences, own = _divergences(self.logs)
        each = divergences - self.known
        mi, saturation = np.maximum(each.mean(axis=1), 0), own.mean(axis=1)
        se = np.hypot(each.std(axis=1) / np.sqrt(each.shape[1]), mi / np.sqrt(len(self.points)))
        return Totals(mi, se, np.full(len(mi), 1e-5), saturation, mi)


def _divergences(logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row of weights' divergence from equal ones, and its own particle's share."""
    top = logs.max(axis=-1)
    logs = np.maximum(logs - top[..., None], np.float32(-40))
    weights = np.exp(logs)
    total = weights.sum(axis=-1).astype(float)
    mean = np.einsum("...n,...n->...", weights, logs) / total
    return mean - np.log(total / logs.shape[-1]), np.exp(-top) / total


@dataclass(frozen=True, eq=False)
class Fantasised(Valuer):
    """By the chain rule, a step adds its score given the simulated outcomes of the earlier ones."""

    later: Callable[[int], Fantasies]
    """Gives an entry's fantasies, which are made only if it is extended."""
    sums: np.ndarray
    """(W, 5): the fields of `Totals`."""

    COUNT = 8

    @classmethod
    def of(cls, request: Request, rng: np.random.Generator) -> "Fantasised":
        now = Fantasies([request.belief], request.goal, rng)
        first = cls._after(now, request.pending) if request.pending else now
        return cls(lambda entry: first, np.zeros((1, 5)))

    @classmethod
    def _after(cls, now: Fantasies, actions: Sequence[Mapping[str, Any]]) -> Fantasies:
        goal = now.goal
        if isinstance(goal, ValueOfInformation) and now.beliefs[0].problem.memoryless:
            joint = replace(goal, earlier=(*goal.earlier, *actions))
            return Fantasies(now.beliefs, joint, np.random.default_rng(len(joint.earlier)))
        return now.after(actions, cls.COUNT)

    def step(
        self, entries: np.ndarray, actions: Columns, which: np.ndarray
    ) -> tuple[np.ndarray, Advance]:
        fantasies = {entry: self.later(entry) for entry in dict.fromkeys(entries.tolist())}
        sums = np.empty((*which.shape, 5))
        for row, entry in enumerate(entries):
            used, places = np.unique(which[row], return_inverse=True)
            found = fantasies[entry].score(take(actions, used))
            score = found.value if isinstance(found, Valuation) else found.ranking_score
            terms = np.c_[score * (score > found.floor), found.se, 0 * score, found.saturation]
            sums[row] = self.sums[entry] + np.c_[terms, found.mi][places]
            sums[row, :, 3] = np.maximum(self.sums[entry, 3], found.saturation[places])

        def advance(parents: np.ndarray, places: np.ndarray) -> Valuer:
            def later(entry: int) -> Fantasies:
                action = action_at(actions, which[parents[entry], places[entry]])
                return self._after(fantasies[entries[parents[entry]]], [action])

            return Fantasised(later, sums[parents, places])

        return sums[..., 0], advance

    def totals(self) -> Totals:
        return Totals(*self.sums.T)
