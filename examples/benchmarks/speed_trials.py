"""Time per psychophysical trial, and threshold error, beside QUEST+ on a grid.

Needs `pip install questplus`. The observer follows a Weibull curve in log contrast, with unknown
threshold, slope, guess rate and lapse rate, drawn from the uniform priors that both methods use.

A trial is the wait between two stimuli: taking in an answer, and choosing the next level.
"""

import argparse
import time
import warnings

import numpy as np
import pymc as pm

import pymc_infoplan as ip

LEVELS = np.linspace(-2.5, 0.5, 100)
RANGES = {"threshold": (-2, 0), "slope": (1, 6), "guess": (0.4, 0.6), "lapse": (0, 0.05)}
GRID = {"threshold": 41, "slope": 21, "guess": 5, "lapse": 5}


def chance(level, threshold, slope, guess, lapse, exp=np.exp):
    return 1 - lapse - (1 - guess - lapse) * exp(-(10 ** (slope * (level - threshold))))


def make_planner(seed: int) -> ip.Planner:
    with pm.Model() as model:
        curve = {name: pm.Uniform(name, *bounds) for name, bounds in RANGES.items()}
        level = pm.Data("level", np.zeros(0))
        pm.Bernoulli("right", chance(level, **curve, exp=pm.math.exp), observed=np.zeros(0))
    return ip.Planner(model, {"level": LEVELS}, random_seed=seed)


def with_planner(seed: int, truth: dict, noise: np.ndarray, clock) -> tuple[list, float, float]:
    """Return the seconds until the first stimulus and of each trial, the estimate and its sd."""
    started = clock()
    planner = make_planner(seed)
    plan = planner.ask()
    seconds = [clock() - started]
    for uniform in noise:
        right, started = uniform < chance(plan.action["level"], **truth), clock()
        planner.tell(plan, right)
        plan = planner.ask()
        seconds.append(clock() - started)
    draws = planner.posterior("threshold")
    return seconds, float(draws.mean()), float(draws.std())


def with_quest(truth: dict, noise: np.ndarray, clock) -> tuple[list, float, float]:
    import questplus

    started = clock()
    axes = {name: np.linspace(*RANGES[name], size) for name, size in GRID.items()}
    quest = questplus.QuestPlusWeibull(
        intensities=LEVELS,
        thresholds=axes["threshold"],
        slopes=axes["slope"],
        lower_asymptotes=axes["guess"],
        lapse_rates=axes["lapse"],
        stim_scale="log10",
    )
    level = quest.next_intensity
    seconds = [clock() - started]
    for uniform in noise:
        right, started = uniform < chance(level, **truth), clock()
        quest.update(intensity=level, response="Yes" if right else "No")
        level = quest.next_intensity
        seconds.append(clock() - started)
    mean, masses = quest.param_estimate["threshold"], quest.marginal_posterior["threshold"]
    return seconds, mean, np.sqrt(masses @ (axes["threshold"] - mean) ** 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--observers", type=int, default=20)
    parser.add_argument("--cpu", action="store_true", help="use CPU time, as on a shared machine")
    arguments = parser.parse_args()
    observers, clock = (
        arguments.observers,
        time.process_time if arguments.cpu else time.perf_counter,
    )
    warnings.simplefilter("ignore")
    rng = np.random.default_rng(0)
    seconds, (errors, widths) = np.zeros((2, observers, 101)), np.zeros((2, 2, observers))
    for i in range(observers):
        truth = {name: rng.uniform(*bounds) for name, bounds in RANGES.items()}
        noise = rng.random(100)
        results = with_planner(i, truth, noise, clock), with_quest(truth, noise, clock)
        for method, (times, estimate, widths[method, i]) in enumerate(results):
            seconds[method, i], errors[method, i] = times, abs(estimate - truth["threshold"])
    first, seconds = seconds[0, :, 0], seconds[..., 1:]
    print(f"until the first stimulus: {first[0]:.1f} s, and later {np.median(first[1:]):.2f} s")
    for name, times, error in zip(
        ("pymc_infoplan", "questplus"), 1e3 * seconds, errors, strict=True
    ):
        print(
            f"{name}: median trial {np.median(times):.1f} ms; an observer's slowest trial "
            f"{np.median(times.max(axis=1)):.0f} ms in the median, {times.max():.0f} ms at most; "
            f"threshold error {error.mean():.4f}"
        )
    print(f"mean posterior sds {widths.mean(axis=1).round(4)}")
    gap = errors[0] - errors[1]
    print(f"ratio of medians {np.median(seconds[1]) / np.median(seconds[0]):.1f}")
    print(f"difference in error {gap.mean():+.4f} ± {gap.std(ddof=1) / observers**0.5:.4f}")


if __name__ == "__main__":
    main()
