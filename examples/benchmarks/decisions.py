"""Values of information against exact ones: the bias, the errors, and their coverage over seeds.

python examples/benchmarks/decisions.py [seeds] [part of a problem's name]
"""

import sys
import time

import numpy as np
import pandas as pd
from decisions_problems import (
    ades,
    ades_studies,
    ades_values,
    curve,
    gain_of,
    surface,
    surface_value,
    two_normals,
    two_normals_value,
)

import pymc_infoplan as ip


def planner(model, actions, seed, **options):
    options |= {"target": ip.Decision("utility"), "progressbar": False, "cores": 1}
    return ip.Planner(model, actions, random_seed=seed, **options)


def singles(study):
    return study.ask().scores[["value", "value_se"]].to_numpy()


def normals():
    model, sizes = two_normals(), [1, 10, 100, 1000, 10**9]
    truths = {f"n = {n:,}": two_normals_value(n) for n in sizes}
    return truths, gain_of(1, np.sqrt(5)), lambda seed: planner(model, {"n": sizes}, seed), singles


def treatment():
    model, names = ades(), ["side effects", "quality of life", "trial"]
    values, perfect = ades_values()

    def start(seed):
        return planner(model, {"measure": names}, seed, likelihood=ades_studies)

    return dict(zip(names, values, strict=True)), perfect, start, singles


def on_surface(mean, covariance, noise, designs, pending=(), told=()):
    model = surface(mean, covariance, noise)
    for setting, y in told:
        slope = covariance[setting] / (covariance[setting, setting] + noise**2)
        mean = mean + slope * (y - mean[setting])
        covariance = covariance - np.outer(slope, covariance[setting])
    before = surface_value(mean, covariance, noise, pending) if pending else 0
    truths = {
        name: surface_value(mean, covariance, noise, [*pending, *design]) - before
        for name, design in designs.items()
    }

    def start(seed):
        study = planner(model, {"setting": np.arange(len(mean))}, seed)
        for setting, y in told:
            study.tell({"setting": setting}, y)
        if pending:
            study.commit(study.evaluate({"setting": pending}))
        return study

    def value(study):
        plans = [study.evaluate({"setting": design}) for design in designs.values()]
        return np.array([[plan.value, plan.value_se] for plan in plans])

    return truths, surface_value(mean, covariance, 1e-3, np.arange(len(mean))), start, value


ARMS = np.zeros(5), np.eye(5)
PROBLEMS = {
    "Two Normals": normals,
    "Treatment": treatment,
    "5 equal arms": lambda: on_surface(
        *ARMS, 1.0, {"1 run": [0], "5 runs": [*range(5)], "100 runs": [*range(5)] * 20}
    ),
    "5 arms, 3 pending": lambda: on_surface(
        *ARMS, 1.0, {"1 run": [3], "4 runs": [0, 3, 4, 4]}, [0, 1, 2]
    ),
    "5 arms, 10 told": lambda: on_surface(
        *ARMS,
        1.0,
        {"1 run": [0]},
        told=list(zip([*range(5)] * 2, np.sin(np.arange(1, 11)), strict=True)),
    ),
    "300 settings, noisy": lambda: on_surface(
        *curve(300), 0.5, {"1 run": [100], "4 runs": [30, 100, 170, 240]}
    ),
    "300 settings, sharp": lambda: on_surface(
        *curve(300), 0.01, {"1 run": [100], "2 runs": [80, 170]}
    ),
    "30 settings, sharp": lambda: on_surface(*curve(30), 0.05, {"4 runs": [3, 10, 17, 24]}),
}


def main(seeds=100, part=""):
    rows = []
    for name in (name for name in PROBLEMS if part in name):
        truths, perfect, start, value = PROBLEMS[name]()
        found, seconds = [], 0.0
        for study in map(start, range(int(seeds))):
            started = time.process_time()
            found.append(value(study))
            seconds += time.process_time() - started
        for (action, truth), (values, se) in zip(
            truths.items(), np.transpose(found, (1, 2, 0)), strict=True
        ):
            errors = np.abs(values - truth)
            rows.append(
                {
                    "problem": name,
                    "action": action,
                    "exact": truth,
                    "mean": values.mean(),
                    "sd": values.std(ddof=1),
                    "se": se.mean(),
                    "most se / perfect": se.max() / perfect,
                    "covered": np.mean(errors <= 1.96 * se),
                    "CPU s, all": seconds / int(seeds),
                }
            )
    print(pd.DataFrame(rows).to_string(index=False, float_format="{:.4g}".format))


if __name__ == "__main__":
    main(*sys.argv[1:])
