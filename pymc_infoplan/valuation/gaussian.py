"""The Gaussian back end: runs add their Fisher matrices to the precision around some draws.

It costs almost nothing, however much the runs teach. But it sees only the neighbourhood of each
draw, so it overrates a design that leaves aliases, and is blind to steps in an outcome.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from pymc_infoplan.core.runs import Columns, length
from pymc_infoplan.criteria.gaussian.covariances import DIGITS, SIGNS, Covariances
from pymc_infoplan.criteria.scorer import Actions
from pymc_infoplan.estimators.estimate import Estimate
from pymc_infoplan.inference.gaussian import Frame
from pymc_infoplan.valuation.leverages import Candidates, Leverages
from pymc_infoplan.valuation.sequences import Advance, SequenceValuer, Totals
from pymc_infoplan.valuation.valuer import ExchangeValuer, Question

MIN_DRAWS = 16
SCORING_WORK, SEARCH_WORK = 2**24, 2**20
"""About how many numbers are computed to score a design, and for one step of a search."""


def scoring_draws(frame: Frame, most: int) -> int:
    """Return at how many draws designs are scored. That does not depend on the design."""
    rows = 100 + sum(len(repeats) for _, repeats in frame.measured)
    count = SCORING_WORK // (2 * frame.size * rows + frame.size**3 // 8)
    # With many latents, the figure at one draw is already a sum of many terms.
    count = min(count, 4096 // frame.size)
    return min(int(np.clip(count, MIN_DRAWS, most)), len(frame.points))


@dataclass(frozen=True, eq=False)
class Gaussian(ExchangeValuer):
    """Any method may raise `NotGaussian`, if it finds that there is no approximation."""

    question: Question
    covariances: Covariances

    method = "gaussian"
    capacity = 1024
    is_noisy = False

    @classmethod
    def of(cls, question: Question, points: int) -> "Gaussian":
        """Return the valuer of the pending runs. Its covariance comes from that many `points`."""
        approximation = question.criterion.gaussian(question.belief)
        frame = Frame(question.belief, np.random.default_rng(question.seed), points)
        around = frame.around(slice(scoring_draws(frame, question.criterion.most_draws)))
        return cls(question, approximation(around, False)).after(question.pending)

    def for_search(self, some: Columns, count: int, size: int) -> "Gaussian":
        """Return the valuer at fewer, other draws, for a batch of `size` from `count` candidates.

        One draw serves if `some` of them show that the model is linear.
        """
        around = self.covariances.around
        if around.frame.is_normal and self.covariances.is_linear:
            few = self.covariances.some(slice(MIN_DRAWS))
            leverages = few.leverages(few.rows(some))
            tolerances = {"rtol": 100 * DIGITS, "atol": DIGITS * leverages.max()}
            if np.allclose(leverages, leverages[:, :1], **tolerances):
                return self.at(slice(-1, None))
        each = around.frame.size + 8 + 100 * self.covariances.work / len(around.centres)
        draws = SEARCH_WORK * np.clip(32 / size, 1 / 4, 2) / (count * each)
        return self.at(slice(-int(np.clip(draws, MIN_DRAWS, len(around.centres))), None))

    def at(self, draws: slice) -> "Gaussian":
        """Return a rougher valuer of the pending runs, at some of the frame's draws."""
        question, frame = self.question, self.covariances.around.frame
        approximation = question.criterion.gaussian(question.belief)
        covariances = approximation(frame.around(draws), True)
        return Gaussian(question, covariances).after(question.pending)

    @property
    def whole_table(self) -> int:  # type: ignore[override]
        """A linear model needs one draw, which leaves time for more candidates."""
        return self.capacity * (4 if len(self.covariances.around.centres) == 1 else 1)

    @property
    def can_be_rough(self) -> bool:
        return len(self.covariances.around.centres) > MIN_DRAWS

    @cached_property
    def _rough(self) -> Covariances:
        return self.covariances.some(slice(-MIN_DRAWS, None))

    def gains(self, actions: Columns) -> Estimate:
        return self.covariances.singles(actions)

    def rough_gains(self, actions: Columns) -> Estimate:
        return self._rough.singles(actions)

    def after(self, actions: Actions) -> "Gaussian":
        return replace(self, covariances=self.covariances.after(actions)[0])

    def total(self, actions: Actions) -> tuple[Estimate, float | None]:
        """Return what the runs add together, and the share of that which is known to be in doubt.

        The share is None if the figure is exact, as for a linear model with known Normal noise.
        """
        start = self.covariances
        later, gains = start.after(actions)
        estimate = start.estimate(gains[..., None])
        value = float(estimate.value[0])
        shift, error = start.misjudged(later, value)
        estimate = replace(
            estimate, value=estimate.value + shift, unseen=np.hypot(estimate.unseen, error)
        )
        alike = np.ptp(gains, axis=1).max() <= 100 * DIGITS * gains.max()
        exact = start.around.frame.is_normal and start.around.always_normal and alike
        return estimate, None if exact and start.is_linear else error / max(value, 1e-300)

    def pool(self, candidates: Columns, places: list[int]) -> Leverages:
        rows = self.covariances.rows(candidates)
        fixed = Candidates(self.covariances, rows, partial(Gaussian, self.question))
        return Leverages.of(fixed, places)

    def side_by_side(self, draws: int) -> "GaussianSequences":
        """Return a valuer of many sequences at once, at the first few draws."""
        covariances = self.covariances.some(slice(draws))
        roots = covariances.roots[:, None]
        return GaussianSequences(covariances, roots, np.zeros(roots.shape[:3]))


@dataclass(frozen=True, eq=False)
class GaussianSequences(SequenceValuer):
    """The entries' covariances lie side by side, as if they were more draws."""

    covariances: Covariances
    roots: np.ndarray
    """(H, W, S, D, D)."""
    gains: np.ndarray
    """(H, W, S)."""

    def step(
        self, entries: np.ndarray, actions: Columns, which: np.ndarray
    ) -> tuple[np.ndarray, Advance]:
        rows, draws = self.covariances.rows(actions), self.roots.shape[2]

        def paired(entries: np.ndarray, which: np.ndarray) -> tuple[Covariances, np.ndarray]:
            own = np.moveaxis(rows[..., which], 3, 0).reshape(-1, *rows.shape[1:3], which.shape[1])
            return self.covariances.side_by_side(self.roots[:, entries]), own

        def advance(parents: np.ndarray, places: np.ndarray) -> SequenceValuer:
            before, own = paired(entries[parents], which[parents, places, None])
            later, gains = before.after_rows(own)
            roots = later.roots.reshape(-1, len(parents), *self.roots.shape[2:])
            gains = self.gains[:, entries[parents]] + gains.reshape(roots.shape[:3])
            return GaussianSequences(self.covariances, roots, gains)

        covariances, own = paired(entries, which)
        gains = covariances.each(own).reshape(len(entries), draws, -1).mean(axis=1)
        so_far = SIGNS[: len(self.gains)] @ self.gains.mean(axis=2)
        return so_far[entries, None] + gains, advance

    def along(self, steps: list[Columns]) -> Totals:
        """The actions are all known, so one call of the model serves."""
        count = length(steps[0])
        kinds, _, draws, size, _ = self.roots.shape
        rows = self.covariances.rows({x: np.concatenate([y[x] for y in steps]) for x in steps[0]})
        rows = np.moveaxis(rows, 3, 0).reshape(len(steps), count * draws, size, -1)
        later, gains = self.covariances.side_by_side(self.roots.repeat(count, axis=1)), []
        for own in rows:
            later, more = later.after_rows(own)
            gains.append(more.reshape(kinds, count, 1, draws))
        sums = np.concatenate(gains, axis=2).cumsum(axis=2).reshape(kinds, -1, draws)
        return replace(self, gains=sums).totals().mapped(lambda x: x.reshape(count, -1))

    def totals(self) -> Totals:
        return Totals.of(self.covariances.estimate(self.gains.mT))
