"""Convergence checks of finished trees, each of which issues a warning."""

from collections.abc import Sequence

import numpy as np

from pymc_infoplan.errors import listed, warn
from pymc_infoplan.trees.growth import Chain, TreeSettings
from pymc_infoplan.trees.refinement import FINEST

FEWEST_EFFECTIVE = 100
WIDEST_GAP = 0.2
"""In log evidence between chains. Losing one mode in five makes such a gap."""
WIDEST_DRIFT = 0.5
"""In log evidence between the search and the recount of one chain."""
MAX_STRAYS = 0.3


def check_chains(
    grown: Sequence[Chain], asked: int, settings: TreeSettings, axes: Sequence[str], failures: int
) -> None:
    """Warn of each reason to distrust the chains, of which the user asked for `asked`."""
    remedy = "Raise evaluations; beyond about eight dimensions, use another sampler."
    if grown[0].interrupted:
        warn(
            f"Interrupted: the result is one tree after {grown[0].evaluations:,} of its "
            f"{settings.evaluations:,} evaluations, and may lack modes."
        )
    elif len(grown) < asked:
        warn(f"Interrupted: the result has the {len(grown)} of {asked} chains that were finished.")
    if failures:
        warn(
            f"The likelihood was NaN at {failures:,} points, which were given zero weight. If the "
            "model should hold there, the posterior and the evidence are wrong."
        )
    evidence = [chain.log_evidence for chain in grown]
    if np.ptp(evidence) > WIDEST_GAP:
        warn(
            f"The chains disagree on the log evidence, from {min(evidence):.2f} to "
            f"{max(evidence):.2f}. Some have probably missed mass. {remedy}"
        )
    if (drift := max(abs(x.log_evidence - x.log_searched) for x in grown)) > WIDEST_DRIFT:
        warn(
            f"A tree's log evidence moved by {drift:.2f} when its boxes were estimated afresh, so "
            f"they do not yet fit the posterior. {remedy}"
        )
    if (ess := min(chain.ess for chain in grown)) < FEWEST_EFFECTIVE:
        warn(
            f"A chain's weights have an ESS of only {ess:.1f}, so a few samples make up its draws "
            f"and its evidence. {remedy}"
        )
    if strays := [chain.strays for chain in grown if chain.strays > MAX_STRAYS]:
        warn(
            f"A tree has missed mass next to its draws: {max(strays):.0%} of the short random "
            f"walks from them ended where it had seen none. Its evidence is unreliable. {remedy}"
        )
    points = np.concatenate([chain.draws for chain in grown])
    at_edge = (np.minimum(points, 1 - points) < 10 * FINEST).mean(0) > 0.01
    if at_edge.any():
        warn(
            f"The posterior of {listed(np.array(axes)[at_edge].tolist())} lies further out in the "
            "prior's tail than the unit cube can resolve, and is cut off. Widen or move the prior."
        )
