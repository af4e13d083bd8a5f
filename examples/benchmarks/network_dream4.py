"""Order the ten knock-outs of each DREAM4 network of ten genes, after Cho et al. (2016).

python examples/benchmarks/network_dream4.py lightlyProcessedDownloadedData.tar.gz

The file is in Bioconductor's package DREAM4; docs/benchmarks/data.md has the link. Every order is
scored on the exact posterior. Standard errors are over the five networks.
"""

import argparse
import warnings
from functools import cache

import numpy as np
import pandas as pd
from network_policies import Exact
from network_truth import paired, ranking
from network_variants import VARIANTS
from recorded import dream4

import pymc_infoplan as ip

STEPS = 5


def planned_order(first, knockouts, options, seed):
    """Yield the planner's first knock-outs, none of them twice."""
    network = ip.GeneNetwork(list(first), first, **options)
    actions = {"knockout": network.genes}
    planner = ip.Planner(
        network, actions, repeat=False, random_seed=seed, progressbar=False, cores=1
    )
    for _ in range(STEPS):
        plan = planner.ask()
        yield (gene := plan.action["knockout"])
        planner.tell(plan, knockouts.loc[gene].to_dict())


def replay(path, number, variant, planned, random):
    """Yield the scores after each step of each order, on one network."""
    first, knockouts, edges = dream4(path, number)
    first, knockouts = variant.levels(first, first), variant.levels(knockouts, first)
    rng = np.random.default_rng(number)

    @cache
    def score(done):
        judge = Exact(first, rng, **variant.options)
        for gene in sorted(done):
            judge.tell(gene, knockouts.loc[gene].to_dict())
        return ranking(judge.edges(4000), edges)

    orders = {
        "random": [rng.permutation(list(first)).tolist() for _ in range(random)],
        "planned": [[*planned_order(first, knockouts, variant.options, s)] for s in range(planned)],
    }
    for policy, several in orders.items():
        for order in several:
            for step in range(1, STEPS + 1):
                yield {"policy": policy, "network": number, **score(frozenset(order[:step]))}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("archive")
    parser.add_argument("--planned", type=int, default=5, help="orders on each network")
    parser.add_argument("--random", type=int, default=100, help="orders on each network")
    names = ["default", "shifts", "tails"]  # there are no drugs, nor spare observational rows
    parser.add_argument("--variants", nargs="+", choices=names, default=names)
    args = parser.parse_args()
    warnings.simplefilter("ignore", ip.InfoplanWarning)
    for name in args.variants:
        rows = pd.DataFrame(
            record
            for number in range(1, 6)
            for record in replay(args.archive, number, VARIANTS[name], args.planned, args.random)
        )
        means = rows.groupby(["policy", "network"]).mean()
        lines = {policy: means.loc[policy] for policy in ("random", "planned")}
        gain = lines["planned - random"] = lines["planned"] - lines["random"]
        table = pd.DataFrame({line: values.apply(paired) for line, values in lines.items()})
        print(f"\n{name}: means over steps 1-{STEPS}\n{table.to_string()}")
        print(gain.T.round(3).to_string(), flush=True)


if __name__ == "__main__":
    main()
