"""Replay the protein signalling data of Sachs et al., Science 308 (2005), a few cells at a time.

python examples/benchmarks/network_sachs.py \\
    sachs.2005.with.jittered.experimental.continuous.txt sachs.2005.ground.truth.graph.txt

Both files are in cmu-phil/example-causal-datasets; docs/benchmarks/data.md has the links.
"""

import argparse
import itertools
import warnings

import numpy as np
import pandas as pd
from network_truth import paired, ranking
from network_variants import VARIANTS
from recorded import sachs_cells, sachs_graphs

import pymc_infoplan as ip

FIRST_CELLS, CELLS_PER_ACTION, STEPS = 50, 5, (0, 5, 10, 20)
POLICIES = ("random", "planned")


def read_cells(path):
    """Return log levels with the columns condition and drug, and the proteins' names."""
    cells = sachs_cells(path)
    cells = cells[cells["condition"] != "ly294002"]  # its raf and mek repeat another condition's
    proteins = [name for name in cells if name not in ("condition", "drug")]
    return np.log(cells[proteins]).join(cells[["condition", "drug"]]), proteins


def start(data, proteins, drugs, seed, variant):
    """Return a planner with the default options, for one variant of the network."""
    network = ip.GeneNetwork(proteins, data, **variant.options)
    return ip.Planner(network, {"drug": drugs}, random_seed=seed, progressbar=False, cores=1)


def score(planner, references):
    """Rank the edges by their posterior probability, against each reference."""
    edges = planner.posterior("edges").mean(["chain", "draw"]).values
    return {
        f"{metric}, {name}": value
        for name, present in references.items()
        for metric, value in ranking(edges, present).items()
    }


def replay(cells, proteins, references, variant, policy, seed):
    """Yield scores at some steps. Conditions that share a target take turns."""
    rng = np.random.default_rng(seed)
    shuffled = cells.sample(frac=1, random_state=rng)
    first = shuffled.loc[shuffled["condition"] == "cd3cd28", proteins][:FIRST_CELLS]
    shuffled[proteins] = variant.levels(shuffled[proteins], first)
    unseen = {name: rows.drop(columns="condition") for name, rows in shuffled.groupby("condition")}
    targets = cells.groupby("condition")["drug"].first().fillna("")
    turns = {drug: itertools.cycle(rows.index) for drug, rows in targets.groupby(targets)}

    def reveal(condition, count):
        rows, unseen[condition] = unseen[condition][:count], unseen[condition][count:]
        return rows

    planner = start(reveal("cd3cd28", FIRST_CELLS), proteins, list(turns), seed, variant)
    yield {"policy": policy, "seed": seed, "step": 0, **score(planner, references)}
    untold = []
    for step in range(1, STEPS[-1] + 1):
        if policy == "random":
            drug = rng.choice(list(turns))
        else:
            drug = None if variant.must_observe(step) else planner.ask().action["drug"]
        untold.append(reveal(next(turns[drug or ""]), CELLS_PER_ACTION))
        if policy == "planned" or step in STEPS:
            planner.tell(pd.concat(untold))
            untold.clear()
        scores = score(planner, references) if step in STEPS else {}
        yield {"policy": policy, "seed": seed, "step": step, "drug": drug or "none", **scores}


def report(rows):
    """Print each policy's scores, their paired differences, and the share of each drug."""
    scores = (
        rows[rows["step"].isin(STEPS)].drop(columns="drug").set_index(["policy", "step", "seed"])
    )
    lines = {name: scores.loc[name] for name in POLICIES}
    lines["planned - random"] = lines["planned"] - lines["random"]
    print(pd.concat({k: v.groupby("step").agg(paired) for k, v in lines.items()}).to_string())
    print(rows.groupby("policy")["drug"].value_counts(normalize=True).unstack().round(2))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cells")
    parser.add_argument("edges")
    parser.add_argument("--repeats", type=int, default=30)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    args = parser.parse_args()
    warnings.simplefilter("ignore", ip.InfoplanWarning)
    cells, proteins = read_cells(args.cells)
    references = sachs_graphs(args.edges, proteins)
    for name in args.variants:
        print(f"\n{name}", flush=True)
        rows = pd.DataFrame(
            record
            for seed in range(args.repeats)
            for policy in POLICIES
            for record in replay(cells, proteins, references, VARIANTS[name], policy, seed)
        )
        report(rows)
    planner = start(cells.drop(columns="condition"), proteins, [None], 0, VARIANTS["default"])
    everything = {k: round(float(v), 3) for k, v in score(planner, references).items()}
    print(f"\nThe default on all {len(cells):,} cells:", everything)


if __name__ == "__main__":
    main()
