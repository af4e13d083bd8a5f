"""The hierarchical problems of docs/benchmarks/designs.md: a plate, a cohort and a survey."""

import numpy as np
import pandas as pd
import pymc as pm

import pymc_infoplan as ip

COMPOUNDS = list("ABCDEFGH")
CONCENTRATIONS = 100 / 10 ** (np.arange(10) / 2)
HOURS = [0.25, 0.5, 1, 2, 4, 6, 8, 12, 24, 36, 48]
DOSE = 4.5


def plate_model(plates=("P1", "P2"), runs=None):
    """Eight dose-response curves, with an effect of the plate: 31 latents for two plates."""
    runs = wells("P1").assign(signal=0.0)[:0] if runs is None else runs
    with pm.Model(coords={"compounds": COMPOUNDS, "plates": list(plates)}) as model:
        compound = pm.Data("compound", pd.Index(COMPOUNDS).get_indexer(runs["compound"]))
        plate = pm.Data("plate", pd.Index(plates).get_indexer(runs["plate"]))
        conc = pm.Data("conc", runs["conc"].to_numpy())
        spread = pm.HalfNormal("tau", 1) * pm.Normal("z", dims="compounds")
        log_ic50 = pm.Deterministic("log_ic50", pm.Normal("m") + spread, dims="compounds")
        hill = pm.LogNormal("hill", 0, 0.3, dims="compounds")[compound]
        bottom = pm.Normal("bottom", 10, 5, dims="compounds")[compound]
        gain = pm.math.exp(pm.HalfNormal("s", 0.1) * pm.Normal("e", dims="plates"))[plate]
        share = 1 / (1 + 10 ** (hill * (pm.math.log(conc) / np.log(10) - log_ic50[compound])))
        mean = (bottom + (pm.Normal("top", 100, 5) - bottom) * share) * gain
        noisy = pm.Normal.dist(mean, pm.HalfNormal("sd", 5))
        pm.Censored("signal", noisy, lower=5, upper=None, observed=runs["signal"].to_numpy())
    return model


def wells(plate):
    return ip.grid(compound=COMPOUNDS, conc=CONCENTRATIONS, plate=[plate])


def usual_plate(plate):
    """Each concentration once, and both ends twice: 96 wells."""
    concentrations = [*CONCENTRATIONS, *CONCENTRATIONS[[0, -1]]]
    return ip.grid(compound=COMPOUNDS, conc=concentrations, plate=[plate])


def plate_truth(rng):
    """Draw the plate's latents from their prior."""
    normal = rng.standard_normal
    return {
        "log_ic50": normal() + abs(normal()) * normal(8),
        "hill": np.exp(0.3 * normal(8)),
        "bottom": 10 + 5 * normal(8),
        "top": 100 + 5 * normal(),
        "gain": dict(zip(["P1", "P2"], np.exp(0.1 * abs(normal()) * normal(2)), strict=True)),
        "sd": 5 * abs(normal()),
    }


def read_plate(design, truth, rng):
    """Return the design with a simulated `signal`."""
    i = pd.Index(COMPOUNDS).get_indexer(design["compound"])
    power = truth["hill"][i] * (np.log10(design["conc"].to_numpy()) - truth["log_ic50"][i])
    mean = truth["bottom"][i] + (truth["top"] - truth["bottom"][i]) / (1 + 10**power)
    mean *= design["plate"].map(truth["gain"]).to_numpy()
    return design.assign(signal=np.maximum(rng.normal(mean, truth["sd"]), 5))


def cohort_model(data, new):
    """One compartment with oral absorption, for the subjects of `data` and some `new` ones."""
    subjects = [*data["subject"].unique(), *new]
    with pm.Model(coords={"subjects": subjects, "parameter": ["ka", "CL", "V"]}) as model:
        subject = pm.Data("subject", pd.Index(subjects).get_indexer(data["subject"]))
        dose, hour = (pm.Data(name, data[name].to_numpy(float)) for name in ("dose", "hour"))
        mu = pm.Normal("mu", np.log([1.5, 0.04, 0.5]), 0.5, dims="parameter")
        omega = pm.HalfNormal("omega", 0.5, dims="parameter")
        own = pm.math.exp(mu + omega * pm.Normal("z", dims=("subjects", "parameter")))
        pm.Deterministic("auc", DOSE / own[:, 1], dims="subjects")
        ka, clearance, volume = (own[subject, i] for i in range(3))
        ke = clearance / volume
        mean = dose / volume * ka / (ka - ke) * (pm.math.exp(-ke * hour) - pm.math.exp(-ka * hour))
        noisy = pm.Normal.dist(mean, pm.HalfNormal("error", 0.3) * mean)
        pm.Censored("conc", noisy, lower=1, upper=None, observed=data["conc"].clip(lower=1).values)
    return model


def cohort_data(theophylline):
    """Return `recorded.theophylline()` as `cohort_model` takes it."""
    table = theophylline.rename(columns=str.lower).rename(columns={"time": "hour"})
    table = table[table["hour"] > 0].assign(subject=lambda x: "S" + x["subject"].astype(str))
    return table[["subject", "dose", "hour", "conc"]].reset_index(drop=True)


def survey_model(seed=0, known_scales=False):
    """900 rows in 85 groups of very unequal size, with an intercept for each and a common slope."""
    rng = np.random.default_rng(seed)
    sizes = rng.lognormal(0, 1, 85)
    group = np.concatenate([np.arange(85), rng.choice(85, 815, p=sizes / sizes.sum())])
    floor = (rng.random(900) < 0.2).astype(float)
    level = rng.normal(1.5, 0.35, 85)[group] - 0.7 * floor + rng.normal(0, 0.75, 900)
    with pm.Model(coords={"groups": [f"G{i}" for i in range(85)]}) as model:
        tau, sd = (0.35, 0.75) if known_scales else (pm.HalfNormal(x, 1) for x in ("tau", "sd"))
        spread = tau * pm.Normal("z", dims="groups")
        a = pm.Deterministic("a", pm.Normal("mu", 0, 5) + spread, dims="groups")
        mean = a[pm.Data("group", group)] + pm.Normal("b", 0, 5) * pm.Data("floor", floor)
        pm.Normal("level", mean, sd, observed=level)
    return model


LOGISTIC_LOWS = np.array([-3, 4, 5, -6, -2.5])


def logistic_model():
    """The logistic regression in four factors of Overstall and Woods (2017)."""
    with pm.Model() as model:
        beta = pm.Uniform("beta", LOGISTIC_LOWS, LOGISTIC_LOWS + 6)
        logit = beta[0] + pm.Data("x", np.zeros((0, 4))) @ beta[1:]
        pm.Bernoulli("y", logit_p=logit, observed=np.zeros(0))
    return model
