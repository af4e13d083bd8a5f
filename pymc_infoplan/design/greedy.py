"""Greedy batch design on particles, around the runs that are still pending.

By the chain rule, the joint information of a batch about the target z is

    I(z; y_1, ..., y_k) = sum_i I(z; y_i | y_1, ..., y_(i-1)).

Each pick maximises its own term per unit cost, with the pending runs counted as earlier picks. The
terms are estimated on fantasy posteriors. Where outcomes are independent given z and costs are
equal, the sum is submodular, and with exact scores greedy choice reaches at least 1 - 1/e of the
best batch (Nemhauser, Wolsey and Fisher 1978; Krause and Guestrin 2005).
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from pymc_infoplan.core.progress import Advance, progress
from pymc_infoplan.core.rows import ROW
from pymc_infoplan.core.runs import described, stack
from pymc_infoplan.design.box import Ranges
from pymc_infoplan.design.design import Design, Request
from pymc_infoplan.design.exchange import any_of
from pymc_infoplan.design.fantasies import Fantasies
from pymc_infoplan.design.rules import Menu, Pick, Picks, dead_end
from pymc_infoplan.design.search import BoxSearch, Choice, best_in_box, best_in_table
from pymc_infoplan.design.utility import Scores
from pymc_infoplan.eig.estimate import Estimate, concatenate
from pymc_infoplan.errors import NoActionLeft, warn

MAX_SETTINGS = 12
"""For how many values of the shared inputs a batch is built."""


def next_pick(
    scores: Scores,
    source: Menu | Ranges,
    request: Request,
    picks: Picks,
    explore: bool,
    ranking: Callable[[Choice], np.ndarray] | None = None,
) -> tuple[Choice, Pick]:
    """Score the candidates, and pick one to follow the earlier picks.

    `ranking` replaces the utility in the pick from a table.
    """
    rules, shown = request.rules, request.belief.settings.progressbar and request.rules.size == 1
    if isinstance(source, Ranges):
        region = rules.region(source, picks)
        search = BoxSearch(scores, source, region.constraints, region.used, rules.check)
        try:
            choice = best_in_box(search, explore, shown)
        except NoActionLeft as error:
            raise (dead_end(rules, len(picks)) if picks else error) from None
        cost = float(choice.costs[choice.index])
        return choice, Pick(choice.index, choice.action, choice.index, cost, explore)
    table, (free, costs) = source.offered, source.offer(picks)
    if not free.any():
        raise dead_end(rules, len(picks))
    scored = np.ones(len(free), dtype=bool)
    if ROW in table.columns and not rules.first.repeat:  # such a row has no second value to score
        scored = source.left[source.rows] & ~np.isin(source.rows, [x.index for x in picks])
    choice = best_in_table(scores, table, costs, free, scored, False, shown)

    utility = choice.utility if ranking is None else ranking(choice)

    def best(free: np.ndarray) -> int:
        return (
            any_of(scores.rng, free)
            if explore
            else int(np.argmax(np.where(free, utility, -np.inf)))
        )

    if (place := source.choose(picks, free, best)) is None:
        raise dead_end(rules, len(picks))
    return replace(choice, index=place, explored=explore), source.pick(place, costs[place], explore)


class Greedy:
    """Picks runs, or scores given ones, each under the fantasies that the earlier ones leave."""

    def __init__(self, request: Request, rng: np.random.Generator) -> None:
        self.request, self.rng, self.invalid = request, rng, 0
        runs = request.rules.size + len(request.pending)
        self.count = 16 if runs <= 12 and request.goal.all_latents else 8
        self.first = self._start()

    def _start(self) -> Fantasies:
        """Return the scores for the first pick."""
        request = self.request
        now = Fantasies([request.belief], request.goal, self.rng)
        return now.after(request.pending, self.count) if request.pending else now

    def singles(self, source: Menu | Ranges) -> Choice:
        """Score each candidate on its own."""
        choice = next_pick(self.first, source, self.request, (), False)[0]
        self._note(self.first)
        return choice

    def choose(self, whole: Menu | Ranges, parts: Sequence[Menu | Ranges]) -> Design:
        """Return the best batch from any one of `parts`, which each fix the shared inputs."""
        rules, singles, designs, failure = self.request.rules, None, [], None
        if rules.shared and rules.size > 1:
            singles = self.singles(whole)
            parts = _leading(parts, whole, singles, rules.shared)
        else:
            parts = [whole]
        shown = self.request.belief.settings.progressbar and rules.size > 1
        with progress("Planning", rules.size * len(parts), shown) as advance:
            for part in parts:
                try:
                    designs.append(self._batch(part, advance))
                except NoActionLeft as error:
                    failure = error
        if not designs:
            assert failure is not None
            raise failure
        design, terms = max(designs, key=lambda pair: self._merit(pair[0]))
        self._warn(design.picks, terms)
        return replace(design, singles=singles or design.singles)

    def _pick(
        self, scores: Scores, source: Menu | Ranges, picks: Picks, explore: bool
    ) -> tuple[Choice, Pick]:
        return next_pick(scores, source, self.request, picks, explore)

    def _merit(self, design: Design) -> float:
        return design.mi / design.cost

    def _design(self, singles: Choice, picks: Picks, terms: Sequence[Estimate]) -> Design:
        return _summed(singles, picks, terms)

    def _batch(self, source: Menu | Ranges, advance: Advance) -> tuple[Design, list[Estimate]]:
        fantasies, rules, picks, terms = self.first, self.request.rules, list[Pick](), []
        for _ in range(rules.size):
            fantasies = fantasies.after([picks[-1].action], self.count) if picks else fantasies
            explore = bool(self.rng.random() < rules.first.explore)
            choice, pick = self._pick(fantasies, source, picks, explore)
            if not picks:
                singles = choice
            picks.append(pick)
            terms.append(choice.estimate.take(np.array([choice.index])))
            self._note(fantasies)
            advance(1)
        return self._design(singles, picks, terms), terms

    def evaluate(self, singles: Choice, picks: Picks) -> Design:
        """Return the design made of these picks."""
        fantasies, terms = self.first, []
        with progress("Scoring", len(picks), self.request.belief.settings.progressbar) as advance:
            for before, pick in zip([None, *picks], picks, strict=False):
                fantasies = fantasies.after([before.action], self.count) if before else fantasies
                terms.append(fantasies.score(stack([pick.action])))
                self._note(fantasies)
                advance(1)
        self._warn(picks, terms)
        return self._design(singles, picks, terms)

    def _note(self, fantasies: Fantasies) -> None:
        self.invalid = max(self.invalid, *(scorer.most_invalid for scorer in fantasies.scorers))

    def _warn(self, picks: Picks, terms: Sequence[Estimate]) -> None:
        warn_invalid(self.invalid, len(self.request.belief.particles.flat))
        warn_saturated(picks, terms)


def warn_saturated(picks: Picks, terms: Sequence[Estimate]) -> None:
    """Say that a pick's score is only a lower bound, if one is."""
    for place in np.flatnonzero([term.saturated[0] for term in terms])[:1]:
        action, mi = described(picks[place].action), terms[place].mi[0]
        if np.isinf(mi):
            warn(
                f"The score of {action} is infinite: no inner particle could have produced "
                "some outcome. Use the default estimator, or more draws."
            )
        else:
            warn(
                f"The score of {action}, {mi:.2f} nats, is saturated: one outcome teaches more "
                "than the particles can show, so take it as a lower bound. The ranking is "
                "rough too. Use more draws if the value matters."
            )


def _summed(singles: Choice, picks: Picks, terms: Sequence[Estimate]) -> Design:
    """Add the terms. A fantasy that is unusual stays so, and then their errors add too."""
    each = concatenate([term.condensed() for term in terms])
    shared = np.linalg.norm(sum(term.influence for term in terms if term.influence.size))
    se = max(np.linalg.norm(each.se), np.linalg.norm([shared, *(x.unseen[0] for x in terms)]))
    saturated = bool(each.saturated.any())
    return Design(singles, tuple(picks), float(each.mi.sum()), float(se), saturated=saturated)


def _leading(
    parts: Sequence[Menu | Ranges], whole: Menu | Ranges, singles: Choice, shared: Sequence[str]
) -> Sequence[Menu | Ranges]:
    """Return the settings with the best single runs, and some from all along that ranking."""
    if isinstance(whole, Ranges):
        return [whole.fixed({x: singles.action[x] for x in shared}), *parts[: MAX_SETTINGS - 1]]
    order = np.argsort([-singles.utility[x.rows].max() for x in parts if isinstance(x, Menu)])
    places = np.arange(len(parts))
    if len(parts) > MAX_SETTINGS:
        half = MAX_SETTINGS // 2
        places = np.append(places[:half], np.linspace(half, len(parts) - 1, half).astype(int))
    return [parts[i] for i in order[places]]


def warn_invalid(invalid: int, particles: int) -> None:
    """Say that some particles were left out of some scores, if any were."""
    if invalid:
        warn(
            f"For some candidates up to {invalid} of {particles} particles predict NaN or invalid "
            "parameters, and were given zero weight there. If the model should hold for them, mend "
            "it; else narrow the priors or the candidates."
        )
