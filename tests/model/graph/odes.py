"""Michaelis-Menten elimination, dC/dt = -vmax C / (km + C), in the ways that users write it."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from scipy.integrate import solve_ivp

HOURS, VOLUME, DOSE, NOISE = 24.0, 10.0, 100.0, 0.2
PRIOR = {"vmax": 0.6, "km": 3.0}
"""The medians of LogNormals whose logs have the sd `SPREAD`."""
SPREAD = 0.3


def slope(c, vmax, km):
    return -vmax * c / (km + c)


def solution(hours, vmax, km, dose=DOSE):
    """The concentration at one time, by SciPy. `vmax` and `km` are vectors."""
    start = np.full(len(vmax), dose / VOLUME)
    found = solve_ivp(lambda t, c: slope(c, vmax, km), (0, hours), start, rtol=1e-10, atol=1e-12)
    return found.y[:, -1]


def runge_kutta(c, vmax, km, dt):
    k1 = slope(c, vmax, km)
    k2 = slope(c + dt / 2 * k1, vmax, km)
    k3 = slope(c + dt / 2 * k2, vmax, km)
    k4 = slope(c + dt * k3, vmax, km)
    return c + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)


def scan(step, **options):
    return pytensor.scan(step, return_updates=False, **options)


def path(vmax, km, steps, dose=DOSE, hours=HOURS):
    """The concentrations after each of so many steps."""
    start = pt.as_tensor(dose / VOLUME, dtype="float64") + 0 * hours
    arguments = [vmax, km, pt.as_tensor(hours / steps, dtype="float64")]
    return scan(runge_kutta, outputs_info=start, non_sequences=arguments, n_steps=steps)


def times(steps):
    return np.arange(1, steps + 1) * HOURS / steps


def labels(vmax, km, steps):
    pm.modelcontext(None).add_coord("time", [f"{t:g} h" for t in times(steps)])
    level = pm.Deterministic("level", path(vmax, km, steps), dims="time")
    return level[pm.Data("t", np.zeros(0, int))]


def interpolated(vmax, km, steps):
    return pt.interp(pm.Data("t", np.zeros(0)), times(steps), path(vmax, km, steps))


def stretched(vmax, km, steps):
    """Each row takes its own step, up to its own time."""
    return path(vmax, km, steps, hours=pm.Data("t", np.zeros(0)))[-1]


def dosed(vmax, km, steps):
    t, dose = pm.Data("t", np.zeros(0, int)), pm.Data("dose", np.zeros(0))
    return path(vmax, km, steps, dose)[t, pt.arange(t.shape[0])]


def euler(vmax, km, steps):
    """Ten small steps lead from each time to the next, and their widths are a sequence."""
    level = scan(
        lambda dt, c, vmax, km: c + dt * slope(c, vmax, km),
        sequences=np.full(10 * steps, HOURS / steps / 10),
        outputs_info=np.float64(DOSE / VOLUME),
        non_sequences=[vmax, km],
    )
    return level[9::10][pm.Data("t", np.zeros(0, int))]


def taps(vmax, km, steps):
    """The two-step method of Adams and Bashforth."""
    dt, start = HOURS / steps, np.float64(DOSE / VOLUME)

    def step(older, c, vmax, km):
        return c + dt * (1.5 * slope(c, vmax, km) - 0.5 * slope(older, vmax, km))

    first = {"initial": pt.stack([runge_kutta(start, vmax, km, -dt), start]), "taps": [-2, -1]}
    level = scan(step, outputs_info=first, non_sequences=[vmax, km], n_steps=steps)
    return level[pm.Data("t", np.zeros(0, int))]


def system(vmax, km, steps):
    """A vector holds what is left and what is gone, and a second output is not fed back."""
    dt = HOURS / steps

    def rates(y, theta):
        rate = slope(y[0], theta[0], theta[1])
        return pt.stack([rate, -rate])

    def step(y, theta):
        y = y + dt * rates(y + dt / 2 * rates(y, theta), theta)
        return y, DOSE / VOLUME - y[1]

    start, theta = np.array([DOSE / VOLUME, 0]), pt.stack([vmax, km])
    _, level = scan(step, outputs_info=[start, None], non_sequences=theta, n_steps=steps)
    return level[pm.Data("t", np.zeros(0, int))]


def counted(vmax, km, steps):
    """The action is the number of steps."""
    t, start = pm.Data("t", np.array(0)), np.float64(DOSE / VOLUME)
    arguments = [vmax, km, np.float64(HOURS / steps)]
    return scan(runge_kutta, outputs_info=start, non_sequences=arguments, n_steps=t + 1)[-1]


SPELLINGS = labels, interpolated, stretched, dosed, euler, taps, system, counted


def elimination(spelling, steps, places):
    """Return a model, its candidates at these places on the grid, and their hours and doses."""
    with pm.Model() as model:
        latents = [pm.LogNormal(name, np.log(median), SPREAD) for name, median in PRIOR.items()]
        mean = spelling(*latents, steps)
        pm.Normal("y", mean, NOISE, observed=np.zeros(0))
    hours, doses = times(steps)[places], np.full(len(places), DOSE)
    actions = {"t": places}
    if spelling is labels:
        actions = {"t": [f"{t:g} h" for t in hours]}
    elif spelling in (interpolated, stretched):
        actions = {"t": (hours := hours - 0.1)}
    elif spelling is dosed:
        actions["dose"] = doses = np.linspace(50, 150, len(places))
    return model, actions, hours, doses
