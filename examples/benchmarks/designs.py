"""The figures of docs/benchmarks/designs.md.

python -m examples.benchmarks.designs plate second_plate cohort survey linear acebayes
"""

import argparse
import time

import numpy as np
import pandas as pd
import pymc as pm

import pymc_infoplan as ip
from examples.benchmarks import designs_judges as judges
from examples.benchmarks import designs_problems as problems
from examples.benchmarks.choosing_problems import pharmacokinetics

QUIET = {"random_seed": 1, "progressbar": False}
FITS = True


def timed(label, work):
    start = time.perf_counter()
    result = work()
    print(f"{label}: {time.perf_counter() - start:.1f} s", flush=True)
    return result


def fit(model):
    if FITS:
        timed("A fit", lambda: pm.sample(model=model, chains=4, cores=2, **QUIET))


def mean(values):
    return f"{np.mean(values):.4f} ± {np.std(values, ddof=1) / np.sqrt(len(values)):.4f}"


def plate(studies=200):
    model, designs = problems.plate_model(), {"usual": problems.usual_plate("P1")}
    for per in (None, {"compound": 12}):
        planner = ip.Planner(model, problems.wells("P1"), target="log_ic50", **QUIET)
        plan = timed(f"ask, per={per}", lambda: planner.ask(batch=96, per=per))  # noqa: B023
        designs[f"per={per}"] = plan.actions.sort_values(["compound", "conc"])
    rng = np.random.default_rng(0)
    runs = problems.read_plate(designs["usual"], problems.plate_truth(rng), rng)
    fit(problems.plate_model(runs=runs))
    entropies = {}
    for name, design in designs.items():
        rng, plan = np.random.default_rng(1), planner.evaluate(design)
        truth = judges.plate_prior(studies, rng)
        draws = judges.plate_posterior(truth, design, judges.plate_signal(truth, design, rng), rng)
        entropies[name] = np.array([np.linalg.slogdet(np.cov(x.T))[1] / 2 for x in draws])
        print(
            f"{name}: says {plan.mi:.2f} ± {plan.se:.2f} nats and sd {plan.expected_sd.mean():.4f};"
            f" simulated sd {mean(draws.std(axis=1).mean(axis=1))},"
            f" nats above the usual {mean(entropies['usual'] - entropies[name])}",
            flush=True,
        )


def second_plate(studies=12, repeats=8):
    """Each study tells a usual first plate, and plans a second, which is then read many times."""
    first, sds = problems.usual_plate("P1"), {"planned": [], "usual": []}
    for seed in range(studies):
        rng = np.random.default_rng(seed)
        truth = judges.plate_prior(1, rng)
        signal = judges.plate_signal(truth, first, rng)
        planner = ip.Planner(
            problems.plate_model(), problems.wells("P2"), target="log_ic50", **QUIET
        )
        planner.tell(first.assign(signal=signal[0]))
        plan = planner.ask(batch=96)
        truth = {name: np.repeat(x, repeats, axis=0) for name, x in truth.items()}
        for name, second in (("planned", plan.actions), ("usual", problems.usual_plate("P2"))):
            both = np.c_[np.repeat(signal, repeats, 0), judges.plate_signal(truth, second, rng)]
            draws = judges.plate_posterior(truth, pd.concat([first, second]), both, rng)
            sds[name].append(draws.std(axis=1).mean())
        print(
            seed, plan.method, plan.expected_sd.mean(), *(x[-1] for x in sds.values()), flush=True
        )
    print({name: mean(x) for name, x in sds.items()}, "ratio", mean(np.divide(*sds.values())))


def cohort(studies=400):
    from examples.benchmarks.recorded import theophylline

    data, new = problems.cohort_data(theophylline()), [f"N{i}" for i in range(12)]
    samples = ip.grid(subject=new, dose=[problems.DOSE], hour=problems.HOURS)
    target = ["mu[CL]", "omega[CL]"]
    planner = ip.Planner(problems.cohort_model(data, new), samples, target=target, **QUIET)
    plan = timed("ask", lambda: planner.ask(batch=36, per={"subject": 3}))
    print(plan.actions.groupby("subject")["hour"].agg(lambda x: tuple(sorted(x))).value_counts())
    usual, sds = planner.evaluate(samples[samples["hour"].isin([1, 6, 24])]), []
    draws = planner.to_arviz().posterior
    draws = {x: np.concatenate(draws[x].values) for x in ("mu", "omega", "error")}
    for name, one in (("planned", plan), ("1, 6, 24 h", usual)):
        sds.append(judges.cohort_sds(draws, one.actions, studies, 0))
        print(f"{name}: says {one.mi:.2f} ± {one.se:.2f} nats, sds {one.expected_sd.values};")
        print("  simulated sds", *map(mean, sds[-1].T), flush=True)
    print("ratios", *map(mean, (sds[0] / sds[1]).T))
    rng, finished = np.random.default_rng(0), plan.actions.reset_index(drop=True)
    own = rng.normal(draws["mu"][0], draws["omega"][0], (12, 3))
    means = judges.blood_levels(
        own[pd.Index(new).get_indexer(finished["subject"])], finished["hour"].to_numpy()[:, None]
    )[:, 0]
    finished["conc"] = rng.normal(means, draws["error"][0] * means)
    fit(problems.cohort_model(pd.concat([data, finished]), []))


def survey():
    candidates = ip.grid(group=[f"G{i}" for i in range(85)], floor=[0.0, 1.0])
    for known in (False, True):
        model = problems.survey_model(known_scales=known)
        planner = ip.Planner(model, candidates, target="a", **QUIET)
        plan = timed(f"ask, known scales: {known}", planner.ask)
        print(plan)
        if not known:
            fit(model)
    error = plan.scores["mi"] - judges.survey_information(model, candidates)
    print(f"largest error of a score: {error.abs().max():.2g} nats")


def linear(count=100):
    """Random linear models, each with its own target, quotas and shared input."""
    shares, errors = [], []
    for seed in range(count):
        rng = np.random.default_rng(seed)
        size, batch = rng.integers(3, 8), int(rng.integers(3, 7))
        rows, prior = rng.normal(size=(18, size)), np.exp(rng.normal(size=size))
        levels = ip.grid(a=range(3), b=range(3), c=range(2))
        per = [{}, {"a": 2}, {"a": 2, "b": 2}][rng.integers(3)]
        shared, target = ["c"] * rng.integers(2), range(rng.integers(1, size + 1))
        with pm.Model() as model:
            a, b, c = (pm.Data(name, np.zeros(0, int)) for name in "abc")
            x = pm.math.constant(rows)[6 * a + 2 * b + c]
            pm.Normal("y", x @ pm.Normal("beta", 0, prior), 0.5, observed=np.zeros(0))
        planner = ip.Planner(model, levels, target=[f"beta[{i}]" for i in target], **QUIET)
        plan = planner.ask(batch=batch, per=per, shared=shared)
        designs = judges.all_designs(levels, batch, per, shared)
        best = judges.linear_information(rows[designs], prior, len(target)).max()
        exact = judges.linear_information(rows[plan.actions.index], prior, len(target))
        shares.append(exact / best)
        errors.append(abs(plan.mi - exact) / plan.se)
    print("lowest shares of the best", np.sort(shares)[:5], "largest error / se", max(errors))


def acebayes(seeds=5):
    def apart(candidates, planner):
        gaps = candidates["t"].to_numpy()[:, None] - planner.pending["t"].to_numpy(float)
        return (np.abs(gaps) >= 0.25).all(axis=1)

    model, box, _ = pharmacokinetics()
    plan = timed("ask", lambda: ip.Planner(model, box, allowed=apart, **QUIET).ask(batch=15))
    hours = np.sort(plan.actions["t"])
    print(
        hours.round(2),
        f"says {plan.mi:.3f} ± {plan.se:.3f};",
        mean(judges.blood_information(hours)),
    )
    box = ip.Box(x=(-np.ones(4), np.ones(4)))
    for seed in range(seeds):
        planner = ip.Planner(problems.logistic_model(), box, random_seed=seed, progressbar=False)
        plan = timed("ask", lambda: planner.ask(batch=16))  # noqa: B023
        exact = judges.logistic_information(np.stack(plan.actions["x"]))
        print(f"says {plan.mi:.3f} ± {plan.se:.3f} by {plan.method}; exactly {exact:.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    studies = {x.__name__: x for x in (plate, second_plate, cohort, survey, linear, acebayes)}
    parser.add_argument("names", nargs="+", choices=studies)
    parser.add_argument("--no-fits", action="store_true", help="leave out pm.sample")
    arguments = parser.parse_args()
    FITS = not arguments.no_fits
    for name in arguments.names:
        studies[name]()
