"""The gene network experiment of Zheng, Pacheco and Fisher (2018), Sec. 5.2.

python examples/benchmarks/network_planning.py [--unequal] [--networks 50] [--save rows.pkl]

All policies meet the same networks and the same noise at each step. Their choices are scored on
the exact posterior, so that a policy's own sampler neither helps nor harms it; "own AUPRC" is
from the graphs that the policy itself holds.
"""

import argparse
import itertools
import time
import warnings

import numpy as np
import pandas as pd
from network_policies import POLICIES, Exact
from network_truth import Truth, paired, ranking

import pymc_infoplan as ip

METRICS = {"MSE": 4, "AUPRC": 3, "AUROC": 3, "own AUPRC": 3}


def measure(truth, judge):
    """Score the exact posterior against the truth."""
    edges, weights = judge.summary()
    error = np.sum((weights - truth.weights) ** 2) / (weights.size - len(weights))
    return {"MSE": error, **ranking(edges, truth.weights != 0), "edges": edges}


def trial(truth, name, seed, steps, prior=None):
    """Run one policy on one network, and yield a record for each step, from 0."""
    rng = np.random.default_rng([seed, 1])
    data = truth.observe(10, rng)
    policy, judge = POLICIES[name](data, seed, prior=prior), Exact(data, [seed, 2], prior=prior)
    for step in range(steps + 1):
        record = {"policy": name, "seed": seed, "step": step}
        if step:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", ip.InfoplanWarning)
                start = time.process_time()
                knockout = policy.choose()
                levels = truth.levels(knockout, rng.standard_normal(len(truth.genes)))
                policy.tell(knockout, levels)
                seconds = time.process_time() - start
            judge.tell(knockout, levels)
            record |= {
                "knockout": knockout or "none",
                "seconds": seconds,
                "warned": len(caught) > 0,
            }
            if hasattr(policy, "planner"):
                record["resampled"] = float(policy.planner.diagnostics["resampled"].iloc[-1] > 0)
        own = ranking(policy.edges(), truth.weights != 0)["AUPRC"]
        yield record | measure(truth, judge) | {"own AUPRC": own}


def report(rows):
    """Print means and paired differences, each with its standard error over networks."""
    for first, last in [(1, 5), (1, 1), (2, 2), (3, 3), (5, 5), (10, 10), (20, 20)]:
        means = (
            rows[rows["step"].between(first, last)].groupby(["policy", "seed"])[[*METRICS]].mean()
        )
        if means.empty:
            continue
        names = rows["policy"].unique()
        lines = {name: means.loc[name] for name in names}
        for base, name in itertools.combinations(names, 2):
            lines[f"{name} - {base}"] = lines[name] - lines[base]
        table = {m: {k: paired(v[m], d) for k, v in lines.items()} for m, d in METRICS.items()}
        print(f"\nSteps {first}-{last}\n{pd.DataFrame(table).to_string()}")
    told = rows[rows["step"] > 0].groupby("policy", sort=False)
    print("\nCPU seconds per step\n", told["seconds"].agg(["mean", "max"]).round(3))
    print("\nShare of steps\n", told[["resampled", "warned"]].mean().astype(float).round(2))
    stages = pd.cut(rows["step"], [0, 5, 10, 20])
    print("\nResampled, by step\n", rows.pivot_table("resampled", "policy", stages).round(2))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--networks", type=int, default=50)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--unequal", action="store_true", help="noise sds from 0.0125 to 0.2")
    parser.add_argument("--off-target", type=float, default=0, help="sd of true shifts, in noises")
    parser.add_argument("--shift-sd", type=float, default=0, help="of the prior, not of the truth")
    parser.add_argument("--fixed", action="store_true", help="repeat the first network")
    parser.add_argument("--save", help="where to pickle the records, for network_figures.py")
    parser.add_argument("--policies", nargs="+", choices=POLICIES, default=list(POLICIES))
    args = parser.parse_args()
    warnings.simplefilter("ignore", ip.InfoplanWarning)
    for name in args.policies:  # compile before timing
        list(trial(Truth.random(0), name, 0, 1))
    records = []
    for seed in range(args.networks):
        truth = Truth.random(0 if args.fixed else seed, 10, args.unequal, args.off_target)
        for name in args.policies:
            records += trial(truth, name, seed, args.steps, ip.NetworkPrior(shift_sd=args.shift_sd))
        if args.save:
            pd.DataFrame(records).to_pickle(args.save)
    report(pd.DataFrame(records))


if __name__ == "__main__":
    main()
