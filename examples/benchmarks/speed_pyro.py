"""Time to equal error against Pyro's nested Monte Carlo, on 100 designs.

Needs `pip install torch pyro-ppl`. Pyro gets one design at a time, which is its faster way. Trial
runs fit its squared error as a / N + b / M^2, which gives the cheapest N and M that match this
library's RMSE against the exact information, and it is run there. Large arrays slow it down, so "At
best" charges it for those N x M pairs at the fastest rate of any of its runs.
"""

import time

import numpy as np
import pyro
import torch
from pyro.contrib.oed.eig import nmc_eig
from scipy.optimize import nnls
from speed_problems import Case, cases

import pymc_infoplan as ip

MAX_PAIRS = 2**25  # Pyro holds all N x M pairs in memory


def ours(case: Case, exact: np.ndarray) -> tuple[float, float, float]:
    """Return the seconds to wrap and to score, and the RMSE, over fresh particles."""
    wraps, seconds, errors = [], [], []
    for seed in range(20):
        started = time.perf_counter()
        planner = ip.Planner(
            case.model(),
            {"x": case.designs},
            likelihood=case.likelihood,
            random_seed=seed,
            progressbar=False,
        )
        wrapped = time.perf_counter()
        scores = planner.ask().scores
        wraps.append(wrapped - started)
        seconds.append(time.perf_counter() - wrapped)
        errors.append(np.mean((scores["mi"] - exact) ** 2))
    return float(np.median(wraps)), float(np.median(seconds)), float(np.sqrt(np.mean(errors)))


def theirs(case: Case, exact: np.ndarray, n: int, m: int) -> tuple[float, float]:
    """Return the seconds for all designs, and the RMSE."""

    def model(design):
        with pyro.plate_stack("plate", design.shape[:-1]):
            prior = pyro.distributions.Normal(torch.zeros(case.latents), 1).to_event(1)
            x = design[(0,) * (design.dim() - 1)]
            pyro.sample("y", case.in_pyro(pyro.sample("theta", prior), x))

    designs = torch.tensor(case.designs, dtype=torch.float32).flatten(1)
    started = time.perf_counter()
    with torch.no_grad():
        mi = [float(nmc_eig(model, x, "y", N=n, M=m)) for x in designs]
    seconds = time.perf_counter() - started
    return seconds, float(np.sqrt(np.mean((mi - exact) ** 2)))


def cheapest(runs: dict, error: float) -> tuple[int, int]:
    """Return the N and M with the fewest pairs for which the runs predict this RMSE."""
    terms = np.array([[1 / n, 1 / m**2] / np.square(rmse) for (n, m), (_, rmse) in runs.items()])
    a, b = nnls(terms, np.ones(len(terms)))[0]
    n, m = 1.5 * a / error**2, max(np.sqrt(3 * b) / error, min(m for _, m in runs))
    shrink = min(1, MAX_PAIRS / (n * m)) ** (1 / 3)
    return round(n * shrink**2), round(m * shrink)


def main() -> None:
    pyro.enable_validation(False)
    pyro.set_rng_seed(0)
    print("| Problem | Wrap | Score | RMSE | N : M | Pyro | RMSE | Ratio | At best |")
    for case in cases():
        exact = np.array([case.exact(x) for x in case.designs])
        wrap, seconds, error = ours(case, exact)
        shapes = [(2**k, 2 ** (19 - k)) for k in range(8, 16)]
        runs = {shape: theirs(case, exact, *shape) for shape in shapes}
        n, m = cheapest(runs, error)
        peer_seconds, peer_error = runs[n, m] = theirs(case, exact, n, m)
        charged = n * m * min(took / np.prod(shape) for shape, (took, _) in runs.items())
        # If Pyro did better than it had to, go back along time ~ error^-3.
        charged *= min(1, peer_error / error) ** 3
        print(
            f"| {case.name} | {wrap:.2f} s | {1e3 * seconds:.0f} ms | {error:.4f} | {n} : {m} | "
            f"{peer_seconds:.1f} s | {peer_error:.4f} | {peer_seconds / seconds:.0f} | "
            f"{charged / seconds:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
