"""Tell a random case to a planner with default settings, and compare it with the exact answer."""

import time
import warnings

import numpy as np

import pymc_infoplan as ip
from tests.generator.models import KINDS, random_case

LIMITS = {"mean": 0.15, "sd": 0.15, "evidence": 0.5}
"""In posterior sds, as a share, and in nats."""


def judged(seed):
    """Return the largest errors for one seed, and any warning about the particles."""
    case, ratio = random_case(seed)
    singly = seed // len(KINDS) % 2 == 1
    row = {"seed": seed, "kind": KINDS[seed % len(KINDS)].__name__, "model": case.description}
    row |= {"ratio": ratio, "singly": singly}
    started = time.process_time()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            row |= _errors(case, seed, singly)
        except ip.InfoplanError as error:
            row |= {"refusal": str(error)}
    # Data five prior sds out are rightly called surprising, which says nothing of the particles.
    doubts = [str(x.message) for x in caught if issubclass(x.category, ip.InfoplanWarning)]
    doubts = [x for x in doubts if "very surprising" not in x]
    right = all(abs(row.get(name, np.inf)) <= limit for name, limit in LIMITS.items())
    seconds = time.process_time() - started
    return row | {"right": right, "warning": doubts[-1] if doubts else "", "seconds": seconds}


def _errors(case, seed, singly):
    planner = ip.Planner(
        case.model, case.runs.drop(columns="y"), random_seed=seed, progressbar=False
    )
    for rows in np.split(np.arange(len(case.runs)), len(case.runs) if singly else 1):
        planner.tell(case.runs.iloc[rows])
    found = [planner.posterior(name).to_numpy() for name in case.judged]
    draws = np.hstack([x.reshape(x.shape[0] * x.shape[1], -1) for x in found])
    exact = case.exact()
    return {
        "mean": np.max(np.abs(draws.mean(axis=0) - exact.mean) / exact.sd),
        "sd": np.max(np.abs(draws.std(axis=0) / exact.sd - 1)),
        "evidence": planner.log_evidence - exact.log_evidence,
        "se": getattr(planner, "log_evidence_se", np.nan),
        "updating": planner.diagnostics["seconds"].sum(),
    }
