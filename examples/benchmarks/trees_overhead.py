"""The share of its time that a tree spends outside the likelihood, on the large mixture.

python examples/benchmarks/trees_overhead.py
"""

import time
from contextlib import contextmanager
from unittest import mock

from trees_mixture import tree
from trees_problems import LARGE

from pymc_infoplan.trees.prior.transform import PriorTransform


@contextmanager
def timing(owner, method):
    """Yield a list that collects the CPU seconds of each call of a method."""
    seconds, function = [], getattr(owner, method)

    def timed(*arguments):
        start = time.process_time()
        result = function(*arguments)
        seconds.append(time.process_time() - start)
        return result

    with mock.patch.object(owner, method, timed):
        yield seconds


def measure(fused):
    with (
        timing(PriorTransform, "log_likelihood") as model,
        timing(PriorTransform, "_draw") as prior_map,
    ):
        start = time.process_time()
        tree(LARGE, 10**7, 0, fused=fused)
        total = time.process_time() - start
    print(
        f"{'fused loop' if fused else 'PyMC model'}: {total:.1f} CPU s; "
        f"tree {1 - sum(model) / total:.1%}, map from the cube {sum(prior_map) / total:.1%}",
        flush=True,
    )


if __name__ == "__main__":
    tree(LARGE, 10**6, 0)  # loads the compiled kernels
    measure(fused=True)
    measure(fused=False)
