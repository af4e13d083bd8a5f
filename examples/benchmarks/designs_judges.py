"""Judge designs in plain NumPy, with none of the library's code.

Designs of one size that get the same seed share their simulated truths and noise.
"""

import itertools

import numpy as np
import pandas as pd
from scipy import special
from scipy.stats import qmc

from examples.benchmarks.designs_problems import COMPOUNDS, DOSE, LOGISTIC_LOWS


def censored_normal(y, mean, sd, lower):
    """Return the log density, less a constant, of readings that cannot fall below `lower`."""
    z = (y - mean) / sd
    logp, low = -(z**2) / 2 - np.log(sd), np.broadcast_to(y <= lower, z.shape)
    logp[low] = special.log_ndtr(z[low])
    return logp


def plate_prior(count, rng):
    """Draw the plate's latents, each as an array (count, size)."""
    m, tau, top, s, sd = rng.standard_normal((5, count, 1))
    ic50, hill, bottom = rng.standard_normal((3, count, 8))
    return {
        "m": m,
        "tau": np.abs(tau),
        "log_ic50": m + np.abs(tau) * ic50,
        "log_hill": 0.3 * hill,
        "bottom": 10 + 5 * bottom,
        "top": 100 + 5 * top,
        "s": 0.1 * np.abs(s),
        "e": rng.standard_normal((count, 2)),
        "sd": 5 * np.abs(sd),
    }


def plate_mean(x, design):
    i, plate = pd.Index(COMPOUNDS).get_indexer(design["compound"]), design["plate"] == "P2"
    distance = np.log(design["conc"].to_numpy()) - np.log(10) * x["log_ic50"][:, i]
    share, bottom = special.expit(-np.exp(x["log_hill"])[:, i] * distance), x["bottom"][:, i]
    return (bottom + (x["top"] - bottom) * share) * np.exp(x["s"] * x["e"])[:, plate.astype(int)]


def plate_signal(truth, design, rng):
    return np.maximum(rng.normal(plate_mean(truth, design), truth["sd"]), 5)


def plate_posterior(truth, design, signal, rng, sweeps=1500):
    """Return draws (studies, sweeps, 8) of log IC50, by Metropolis steps within Gibbs.

    A study's truth is an exact draw from its posterior, so its chain starts there.
    """
    wells = np.eye(8)[pd.Index(COMPOUNDS).get_indexer(design["compound"])]

    def terms(x):
        """Return the log posterior (studies, 8), as a term for each compound."""
        z = (x["log_ic50"] - x["m"]) / x["tau"]
        own = z**2 + (x["log_hill"] / 0.3) ** 2 + ((x["bottom"] - 10) / 5) ** 2
        common = x["m"] ** 2 + x["tau"] ** 2 + ((x["top"] - 100) / 5) ** 2 + (x["s"] / 0.1) ** 2
        common += (x["e"] ** 2).sum(axis=1, keepdims=True) + (x["sd"] / 5) ** 2
        data = censored_normal(signal, plate_mean(x, design), x["sd"], 5) @ wells
        return data - (own + common / 8) / 2 - np.log(x["tau"]) + 0 * np.log(x["s"])

    def ridge(x, step):
        """Move the top against the plates' effects, which the data hardly tell apart."""
        return {"top": x["top"] + step, "e": x["e"] - np.log1p(step / x["top"]) / x["s"]}

    x, draws = dict(truth), []
    scales = {name: np.full(value.shape, 0.1) for name, value in {**x, "ridge": x["top"]}.items()}
    now = terms(x)
    for sweep in range(sweeps + 150):
        for name, scale in scales.items():
            step = scale * rng.standard_normal(scale.shape)
            moved = ridge(x, step) if name == "ridge" else {name: x[name] + step}
            with np.errstate(all="ignore"):
                new = terms(x | moved)
            gain = new - now if scale.shape[1] == 8 else (new - now).sum(axis=1, keepdims=True)
            taken = -rng.exponential(size=gain.shape) < gain
            x |= {key: np.where(taken, value, x[key]) for key, value in moved.items()}
            now = np.where(taken, new, now)
            scale *= np.exp(0.25 * (taken - 0.4) * (sweep < 150))
        draws.append(x["log_ic50"])
    return np.stack(draws[150:], axis=1)


def blood_levels(logs, hours):
    ka, clearance, volume = np.exp(logs.T[..., None])
    ke = clearance / volume
    return DOSE / volume * ka / (ka - ke) * (np.exp(-ke * hours) - np.exp(-ka * hours))


def cohort_sds(posterior, design, studies, seed):
    """Return the posterior sds (studies, 2) of the mean and spread of log clearance.

    Draws of the population's parameters, from before the new subjects, are reweighted. Each
    subject's own parameters are summed out over one large sample that all the draws share.
    """
    rng = np.random.default_rng(seed)
    mu, omega, error = (posterior[name] for name in ("mu", "omega", "error"))
    parents = rng.integers(len(mu), size=12_000)
    pool = rng.normal(mu[parents], 1.3 * omega[parents])

    def population(widen):
        z = (pool - mu[:, None]) / (widen * omega[:, None])
        return np.exp(-(z**2).sum(axis=2) / 2) / (widen * omega).prod(axis=1, keepdims=True)

    shares = population(1) / population(1.3).mean(axis=0)
    shares = (shares / shares.sum(axis=1, keepdims=True)).astype(np.float32)

    truths, log_weights = rng.integers(len(mu), size=studies), np.zeros((len(mu), studies))
    levels = np.array_split(np.argsort(error), 6)  # of the error, whose posterior is narrow
    for _, rows in design.groupby("subject"):
        hours = np.sort(rows["hour"].to_numpy())
        mean = blood_levels(rng.normal(mu[truths], omega[truths]), hours)
        conc = np.maximum(rng.normal(mean, error[truths, None] * mean), 1)
        possible = np.maximum(blood_levels(pool, hours), 1e-9)[:, None]
        for level in levels:
            logp = censored_normal(conc, possible, error[level].mean() * possible, 1).sum(axis=2)
            log_weights[level] += np.log(shares[level] @ np.exp(logp).astype(np.float32) + 1e-30)
    weights, values = special.softmax(log_weights, axis=0).T, np.c_[mu[:, 1], omega[:, 1]]
    return np.sqrt(weights @ values**2 - (weights @ values) ** 2)


def survey_information(model, candidates):
    """Return what each candidate teaches about the intercepts, where the scales are known."""

    def rows(group, floor):
        return np.c_[np.eye(85)[group], floor]

    prior = np.full((86, 86), 25.0) + 0.35**2 * np.eye(86)
    prior[85], prior[:, 85], prior[85, 85] = 0, 0, 25
    data = rows(model["group"].get_value(), model["floor"].get_value())
    precision = np.linalg.inv(prior) + data.T @ data / 0.75**2
    new = rows(candidates["group"].str[1:].astype(int), candidates["floor"])
    total = np.einsum("ai,ij,aj->a", new, np.linalg.inv(precision), new)
    return np.log((0.75**2 + total) / (0.75**2 + new[:, 85] ** 2 / precision[85, 85])) / 2


def all_designs(table, size, per, shared):
    """Return the rows (designs, size) of every design that keeps to the quotas."""
    designs = np.array(list(itertools.combinations_with_replacement(range(len(table)), size)))
    for name, most in per.items():
        values = table[name].to_numpy()[designs]
        designs = designs[(values[:, :, None] == values[:, None]).sum(axis=2).max(axis=1) <= most]
    for name in shared:
        designs = designs[np.ptp(table[name].to_numpy()[designs], axis=1) == 0]
    return designs


def linear_information(rows, prior, count):
    """Return what rows (..., runs, D), with noise 0.5, teach about the first coefficients."""
    after = np.linalg.inv(np.diag(prior**-2) + rows.mT @ rows / 0.25)[..., :count, :count]
    return np.log(prior[:count]).sum() - np.linalg.slogdet(after)[1] / 2


def blood_information(hours, studies=20_000, inner=30_000):
    """Return log p(y | x) - log p(y) in simulated studies of `choosing_problems.pharmacokinetics`.

    The truth is counted among the prior draws that give p(y), so the mean is a lower bound.
    """
    rng = np.random.default_rng(0)
    logs = rng.normal(np.log([1, 0.1, 20]), np.sqrt(0.05), (inner, 3))
    ka, ke, volume = np.exp(logs.T[..., None])
    mean = 400 / volume * ka / (ka - ke) * (np.exp(-ke * hours) - np.exp(-ka * hours))
    precision, found = 1 / (0.01 * mean**2 + 0.1), []
    rest = (mean**2 * precision - np.log(precision)).sum(axis=1)
    for truths in np.array_split(np.arange(studies), studies // 100):
        y = rng.normal(mean[truths], precision[truths] ** -0.5)
        logp = y @ (mean * precision).T - (y**2 @ precision.T + rest) / 2
        found.append(np.diag(logp[:, truths]) - special.logsumexp(logp, axis=1) + np.log(inner))
    return np.concatenate(found)


def logistic_information(x):
    """Return the information of 16 runs of `logistic_model`, summed over all 65,536 outcomes."""
    beta = LOGISTIC_LOWS + 6 * qmc.Sobol(5, seed=0).random(2**16)
    p = special.expit(beta[:, :1] + beta[:, 1:] @ x.T)

    def outcomes(p):
        table = np.ones((len(p), 1))
        for column in p.T[..., None]:
            table = np.hstack([table * column, table * (1 - column)])
        return table

    joint = outcomes(p[:, :8]).T @ outcomes(p[:, 8:]) / len(p)
    return special.entr(joint).sum() - (special.entr(p) + special.entr(1 - p)).sum(axis=1).mean()
