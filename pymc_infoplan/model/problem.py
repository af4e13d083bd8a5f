"""A PyMC model as a problem."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pymc as pm
from pymc.distributions.transforms import LogOddsTransform, LogTransform, SimplexTransform

from pymc_infoplan.core.compat import group_of
from pymc_infoplan.core.discrepancy import Basis, Discrepancy
from pymc_infoplan.core.jit import Kernels
from pymc_infoplan.core.levels import Levels
from pymc_infoplan.core.runs import (
    Columns,
    Runs,
    action_at,
    by_measure,
    described,
    distinct,
    history_table,
    length,
    take,
)
from pymc_infoplan.eig.predictive import Predictive
from pymc_infoplan.errors import (
    InfoplanError,
    ModelError,
    NoRoute,
    NotGaussian,
    OptionError,
    listed,
    warn,
)
from pymc_infoplan.model.centring import centring_charts, normal_effects
from pymc_infoplan.model.discrepancy.basis import is_far
from pymc_infoplan.model.discrepancy.survey import bases_for
from pymc_infoplan.model.experiment.effects import ADVICE
from pymc_infoplan.model.formulas.terms import with_calls_computed
from pymc_infoplan.model.graph.distributions import is_discrete
from pymc_infoplan.model.graph.evaluate import ONE_AT_A_TIME, Function
from pymc_infoplan.model.graph.latents import constant_value
from pymc_infoplan.model.graph.rewriting import depends
from pymc_infoplan.model.graph.snapshot import unpickled
from pymc_infoplan.model.graph.tape import Term
from pymc_infoplan.model.levels.drawing import Extension
from pymc_infoplan.model.levels.resizing import resized
from pymc_infoplan.model.likelihood import reference
from pymc_infoplan.model.likelihood.base import evenly_spaced
from pymc_infoplan.model.likelihood.dependent import DependentRows
from pymc_infoplan.model.likelihood.independent import IndependentRows
from pymc_infoplan.model.likelihood.simulation_check import check_simulation
from pymc_infoplan.model.parents import refuse_unlisted_parents
from pymc_infoplan.model.peaks import true_modes
from pymc_infoplan.model.quantities import ModelQuantities
from pymc_infoplan.model.routes import failure, other_routes
from pymc_infoplan.model.schema import ModelSchema
from pymc_infoplan.model.start import sampling
from pymc_infoplan.model.start.from_fit import fitted_points
from pymc_infoplan.model.start.prior import CannotDraw, Prior
from pymc_infoplan.model.steps import STEP_CLASSES, FunctionMove, StepMove
from pymc_infoplan.model.wrapping import has_table, wrap
from pymc_infoplan.problem import Effects, Extend, Problem, Process, Setup, Smooth, Space
from pymc_infoplan.smc.charts import Chart
from pymc_infoplan.smc.jumps import jumped
from pymc_infoplan.smc.modes import MAX_COLUMNS, Modes, searchable
from pymc_infoplan.smc.particles import Size
from pymc_infoplan.smc.rejuvenation import fewest_particles, may_use_gradients, rejuvenate
from pymc_infoplan.smc.walk import Density

MAX_LOG = 1e12


class ModelProblem(Problem):
    """The posterior is the model's own log density plus the log likelihood of each run."""

    kernels: tuple[Kernels, ...] = (Kernels.MOVES,)

    def __init__(
        self, pickled: bytes, setup: Setup, checked: bool = False, additions: int = 0
    ) -> None:
        """Wrap a pickled model, which already has the first `additions` of the setup's levels.

        With `checked`, its densities are not compared with PyMC's again.
        """
        self.setup = setup
        try:
            inputs = setup.example.keys() - set(setup.ignored) if setup.likelihood is None else ()
            self._pickled = resized(pickled, setup.levels[additions:], inputs)
            self._wrap(checked)
        except NoRoute as error:
            routes = other_routes(setup, has_table(unpickled(pickled), setup))
            raise ModelError(f"{error}{routes}") from None
        except InfoplanError:
            raise
        except Exception as error:
            model = unpickled(pickled)
            raise failure(model, setup, has_table(model, setup)) from error

    def _wrap(self, checked: bool) -> None:
        setup = self.setup
        if setup.sampler is not None and not callable(setup.sampler):
            raise OptionError(f"sampler must be a function like pm.sample; got {setup.sampler!r}.")
        self.parts = parts = wrap(self._pickled, setup)
        self.latents, self.likelihood, self.own = parts.latents, parts.likelihood, parts.own_runs
        self.scored = parts.scored or parts.likelihood
        self.discrete = bool(self.latents.discrete.all())
        self.memoryless = isinstance(self.likelihood, IndependentRows)
        model = self.latents.model
        data = (constant_value(model.rvs_to_values[rv]) for rv in model.observed_RVs)
        self.observations = len(self.own) + sum(values.size for values in data)
        if parts.ignores_data and setup.idata is not None:
            raise OptionError(
                "It cannot be ruled out that idata is a fit to values of "
                f"{listed(parts.outcome_names)} that ip.Rows treats as not yet measured. If they "
                "are all real, pass again=True to ip.Rows; otherwise leave idata out."
            )
        self.schema: ModelSchema = ModelSchema(parts, setup)
        self.quantities: ModelQuantities = ModelQuantities(parts, self._density)

        self._trial = trial = reference.trial_points(self.latents)
        example = self.schema.example
        self._custom_move = self._read_move(setup.move)
        if not checked:
            for rv in self.latents.model.free_RVs:
                if isinstance(rv.owner.op, pm.Censored.rv_type):
                    warn(
                        f"The latent {rv.name!r} is censored, and moves cannot enter or leave its "
                        "limits. Clip an uncensored latent in a Deterministic instead."
                    )
            reference.check_own_rows(self.latents, self.likelihood, parts.references)
        if not (checked or setup.preview) and isinstance(self.likelihood, IndependentRows):
            alone = setup.rows is None and all(len(x.values) < 2 for x in parts.references)
            for index in by_measure(example):
                reference.check_new_rows(self.likelihood, take(example, index), trial, alone)
                check_simulation(self.likelihood, take(example, index), trial)

    def __reduce__(self) -> tuple[Any, ...]:
        setup = dataclasses.replace(self.setup, idata=None)
        return _restore, (type(self), self._pickled, setup, self.tuning)

    def with_levels(self, levels: Levels, history: Runs) -> tuple["ModelProblem", Extend]:
        setup = dataclasses.replace(self.setup, idata=None, levels=(*self.setup.levels, levels))
        # `Extension` compares the new densities with the present ones, which were checked.
        problem = ModelProblem(self._pickled, setup, checked=True, additions=len(self.setup.levels))
        problem.tuning = self.tuning
        problem.schema.check_extends(self.schema)
        return problem, Extension(self.parts, problem.parts, history)

    def bases(
        self, settings: Discrepancy, inputs: Columns, weights: np.ndarray, others: Columns
    ) -> tuple[Basis, ...]:
        return bases_for(self.parts, settings, inputs, weights, others)

    def check_reach(self, actions: Columns) -> None:
        some = take(actions, evenly_spaced(length(actions), 4096))
        for basis in self.setup.bases:
            if (far := np.flatnonzero(is_far(basis, self.likelihood.encode(some)))).size:
                return warn(
                    f"{described(action_at(some, far[0]))} lies outside the inputs that the "
                    "discrepancy was set up for, so it fades there, and predictions are too sure. "
                    "Let the candidates or ip.Predictions cover it; in a study under way, save, "
                    "and load with rebuild=True."
                )

    def for_target(self) -> "ModelProblem":
        if self.scored is self.likelihood:
            return self
        other = object.__new__(type(self))
        setup = dataclasses.replace(self.setup, targeted=True)
        vars(other).update(vars(self), scored=self.likelihood, setup=setup)
        return other

    def _read_move(self, move: Any) -> StepMove | FunctionMove | None:
        if isinstance(move, type) and issubclass(move, STEP_CLASSES):
            return StepMove(move, self.latents)
        if move is not None and (isinstance(move, type) or not callable(move)):
            raise OptionError(
                "move must be the class pm.NUTS, pm.HamiltonianMC, pm.Metropolis or pm.Slice, or "
                f"a function f(points, *, logp, history, rng); got {move!r}."
            )
        return None if move is None else FunctionMove(move, self.latents)

    @property
    def tuning(self) -> tuple[int, ...]:
        return (getattr(self.scored, "nodes", 0),)

    @tuning.setter
    def tuning(self, tuning: tuple[int, ...]) -> None:
        if isinstance(self.scored, IndependentRows):
            [self.scored.nodes] = tuning

    def start(self, size: Size, rng: np.random.Generator, progressbar: bool) -> np.ndarray:
        # Here and not in wrapping, since a study that is under way has settled this.
        refuse_unlisted_parents(self.parts, self.setup)
        count = math.prod(size)
        if self.setup.preview and self.setup.idata is None and not self._is_prior(()):
            # These only let an `actions` function show its columns, so no sampler is run.
            points = np.resize(self._trial, (*size, self._trial.shape[1]))
        elif self.setup.idata is None or self._fit_lacks_discrepancy():
            points = self.draw((), size, rng, progressbar)
        else:
            points = self._fitted(size, rng)
        if isinstance(self.scored, IndependentRows) and not self.setup.preview:
            reference.choose_nodes(self.scored, self.schema.example, points.reshape(count, -1))
        return points

    def _fitted(self, size: Size, rng: np.random.Generator) -> np.ndarray:
        """Return the first points, from `idata`."""
        model = self.quantities.conditioned(()) if self.own else self.latents.model
        idata, density, names = self.setup.idata, self._density(()), self.schema.outcome_names
        if translate := getattr(self.latents.model, "translate_fit", None):
            idata = translate(idata)
        flat, copies = fitted_points(
            self.latents, model, idata, math.prod(size), rng, density, names
        )
        points = flat.reshape(*size, -1)
        if copies:
            points, _ = self.move(points, (), (), np.ones(len(points)), rng)
        return self._with_all_modes(points, (), rng)

    def prepare(
        self, points: np.ndarray, runs: Runs, targeted: bool, rng: np.random.Generator
    ) -> None:
        density, [flat] = self._density(runs), points
        self.log_likelihood(flat, runs, ())
        self._quadrature_gap(flat, runs)
        density.value(points)
        if may_use_gradients(density) or targeted or isinstance(self._custom_move, StepMove):
            density.with_gradient()
        if flat.shape[1] <= MAX_COLUMNS:
            self._own_likelihood(self._with_prior_draws(flat, rng))
        if targeted:
            with contextlib.suppress(NotGaussian):
                self.smooth(runs)

    def _fit_lacks_discrepancy(self) -> bool:
        """Return whether the model's own data would change the fit through it, and warn if so."""
        model, fitted = self.latents.model, group_of(self.setup.idata, "posterior")
        lacking = [model[x] for x in self.parts.added if fitted is not None and x not in fitted]
        if not (lacking and (self.own or depends(model.observed_RVs, lacking))):
            return False
        warn(
            "idata is a fit without the discrepancy, which the model's own data inform too. The "
            "sampler runs again in its place. Leave idata out to avoid this warning."
        )
        return True

    def _is_prior(self, history: Runs) -> bool:
        return not history and not self.own and self._is_plain

    @functools.cached_property
    def _is_plain(self) -> bool:
        return sampling.is_plain_prior(self.latents.model)

    def draw(
        self, history: Runs, size: Size, rng: np.random.Generator, progressbar: bool
    ) -> np.ndarray:
        if self.setup.sampler is None and self._is_prior(history):
            points = sampling.prior_points(self.latents, math.prod(size), rng)
            if points is not None:
                return points.reshape(*size, -1)
        model, sampler = self.quantities.conditioned(history), self.setup.sampler
        if sampler is None and self.parts.added:  # a discrepancy's size makes a funnel
            sampler = functools.partial(pm.sample, target_accept=0.95)
        model = with_calls_computed(model)
        sampling.refuse_improper(model)
        points = sampling.sampled_points(self.latents, model, sampler, size, rng, progressbar)
        return self._with_all_modes(points, history, rng)

    def _with_all_modes(
        self, points: np.ndarray, history: Runs, rng: np.random.Generator
    ) -> np.ndarray:
        """Return a sampler's draws (P, n, D), moved into any mode that some chain has missed."""
        _, draws, columns = points.shape
        if self.setup.preview or self._is_prior(history) or not searchable(columns, draws):
            return points
        rng, flat = rng.spawn(1)[0], points.reshape(-1, columns)
        modes = self._find_modes(history, flat, rng)
        if not modes:
            return points
        held = modes.hold(flat).reshape(len(modes), len(points), draws).mean(axis=2)
        missed = modes[held.min(axis=1) < 0.1]
        moved = jumped(points, self._density(history), missed, rng) if missed else None
        if moved is None:
            return points
        return self.move(moved, history, (), np.ones(len(points)), rng)[0]

    def _find_modes(self, history: Runs, starts: np.ndarray, rng: np.random.Generator) -> Modes:
        known = [*self.own, *history]
        told = self.likelihood.term(known, (), often=bool(history)) if known else None

        def log_likelihood(points: np.ndarray) -> np.ndarray:
            [own] = self._own_likelihood(points)
            return np.asarray(own + told(points, False)[0] if told else own)

        model, told_at = self.latents.model, {name: x.action for x in known for name in x.outcome}
        counts = not model.potentials and all(map(is_discrete, model.observed_RVs))
        counts &= all(self.likelihood.expects(x, name)[1] for name, x in told_at.items())
        starts = self._with_prior_draws(starts, rng)
        return true_modes(self._density(history), log_likelihood, counts, starts, rng)

    def _with_prior_draws(self, starts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if not self._is_prior(()):
            with contextlib.suppress(CannotDraw):  # as under a flat prior
                return np.concatenate([starts, Prior.of(self.latents).points(len(starts), rng)])
        return starts

    @functools.cached_property
    def _own_likelihood(self) -> Function:
        model = self.latents.model
        if not (model.observed_RVs or model.potentials):
            return lambda points: [np.zeros(len(points))]
        with ONE_AT_A_TIME:
            return self.latents.function([model.datalogp])

    def log_likelihood(self, points: np.ndarray, runs: Runs, history: Runs) -> np.ndarray:
        return self.likelihood.term(runs, [*self.own, *history])(points, False)[0]

    def fewest(self, history: Runs) -> int | None:
        # Only the default moves are known to part copies again.
        if self._custom_move is not None or self.latents.discrete.any():
            return None
        return fewest_particles(len(self.latents.initial), len(self.own) + len(history))

    def spaces(self, history: Runs) -> list[Space]:
        term = functools.cache(lambda: self.likelihood.term(history, self.own))
        space = Space(
            columns=slice(None),
            size=len(self.latents.initial),
            density=self._density(history),
            log_likelihood=lambda points: term()(points, False)[0],
            find_modes=functools.partial(self._find_modes, history),
            is_prior=self._is_prior(()),
            canonical=self.latents.canonical,
        )
        return [space]

    def smooth(self, history: Runs) -> Smooth:
        if self.latents.discrete.any():
            raise NotGaussian("the model has discrete latents")
        if not self.memoryless:
            raise NotGaussian("the model's rows depend on each other")
        measured = [run.action for run in (*self._own_rows, *history)]
        non_centred = next((chart for chart in self._charts if chart.standardises), None)
        return Smooth(self._density(history), measured, non_centred, self._effects)

    @functools.cached_property
    def _effects(self) -> Effects | None:
        return normal_effects(self.latents, self._charts)

    @functools.cached_property
    def _own_rows(self) -> Runs:
        """The model's own data as runs, as far as they are rows of an outcome."""
        if self.setup.rows is not None and not self.setup.rows.again:
            return self.own
        references = self.parts.references
        if len(references) < len(self.schema.outcome_names):
            return ()
        return references[0].runs(np.arange(len(references[0].values)), self.likelihood.inputs)

    def warnings(self, points: np.ndarray, runs: Runs) -> list[str]:
        found = []
        for actions, _ in distinct([run.action for run in runs]) if self.setup.bases else ():
            self.check_reach(actions)
        if not self._quadrature_gap(points, runs) < 0.05 * np.sqrt(len(runs)):
            found.append(
                "These outcomes are too sharp for the integral over each row's own latent, "
                f"which was set up for the study's start, so the posterior is inexact. {ADVICE}"
            )
        if any(chart.unresolved(points[None]).any() for chart in self._charts):
            found.append(
                "For some particles a hierarchy's spread is lost in the rounding of its mean, so "
                "the posterior is inexact. Write it non-centred, as mean + spread * z, or give "
                "the spread a prior with less mass near zero."
            )
        if self._too_far(points).any():
            found.append(
                "Some particles lie beyond the range of floats, so the posterior is inexact until "
                "more data remove them. Priors such as Gamma(0.01, 0.01) on the shape of a Beta or "
                "a Gamma put most of their mass there; prefer Gamma(1, 0.01), say."
            )
        return found

    def _quadrature_gap(self, points: np.ndarray, runs: Runs) -> float:
        """Return how far a finer integral over each row's own latent moves the log likelihood."""
        rows = self.likelihood
        if not (isinstance(rows, IndependentRows) and rows.has_effects):
            return 0.0
        rules = rows, rows.with_nodes(2 * rows.nodes - 1)
        coarse, fine = (rule.term(runs, ())(points, False)[0] for rule in rules)
        return float(np.mean(np.abs(fine - coarse)))

    def _density(self, history: Runs, runs: Runs = (), beta: np.ndarray | None = None) -> Density:
        if beta is None or np.all(beta == 1):
            history, runs = [*history, *runs], ()
        # A first plan alone would not repay loading the tape machine, unless the model is large.
        known, often = [*self.own, *history], bool(history or runs)
        prior: Term = functools.partial(self.latents.log_density, often=often)
        told = functools.cache(lambda: [self.likelihood.term(known, (), often)] if known else [])
        tempered = self.likelihood.term(runs, known, often) if runs else None

        def evaluate(points: np.ndarray, gradient: bool) -> list[np.ndarray]:
            flat = points.reshape(-1, points.shape[2])
            parts = [term(flat, gradient) for term in (prior, *told())]
            with np.errstate(invalid="ignore", over="ignore"):
                if tempered is not None and beta is not None:
                    scale = np.repeat(beta, points.shape[1])
                    parts.append([(scale * x.T).T for x in tempered(flat, gradient)])
                logp, *rest = (functools.reduce(np.add, x) for x in zip(*parts, strict=True))
            logp = np.where((logp < np.inf) & ~self._too_far(flat), logp, -np.inf)
            return [logp.reshape(points.shape[:2]), *(x.reshape(points.shape) for x in rest)]

        @functools.cache
        def with_gradient() -> Callable[[np.ndarray], Any] | None:
            possible = self.latents.has_gradient(often) and all(
                self.likelihood.has_gradient(part, often) for part in (known, runs) if part
            )
            return functools.partial(evaluate, gradient=True) if possible else None

        def value(points: np.ndarray) -> np.ndarray:
            return evaluate(points, False)[0]

        discrete, categories = self.latents.discrete, self.latents.categories
        return Density(value, with_gradient, discrete, categories, lambda: self._charts)

    def _too_far(self, points: np.ndarray) -> np.ndarray:
        """Return which points (N, D) have a log so large that their density is only rounding."""
        far = np.zeros(len(points), dtype=bool)
        if max(points.max(initial=0), -points.min(initial=0)) > MAX_LOG:
            for rv, transform in self.latents.model.rvs_to_transforms.items():
                if isinstance(transform, LogTransform | LogOddsTransform | SimplexTransform):
                    far |= (
                        np.abs(points[:, self.latents.columns[rv.name]]).max(1, initial=0) > MAX_LOG
                    )
        return far

    @functools.cached_property
    def _charts(self) -> list[Chart]:
        with ONE_AT_A_TIME:
            return centring_charts(self.latents, self.parts.parameters)

    def move(
        self,
        points: np.ndarray,
        history: Runs,
        runs: Runs,
        beta: np.ndarray,
        rng: np.random.Generator,
    ) -> tuple[np.ndarray, float]:
        if self._custom_move is None:
            return rejuvenate(points, self._density(history, runs, beta), rng)
        move: Callable[..., tuple[np.ndarray, float]] = self._custom_move
        if isinstance(move, FunctionMove):
            inputs = [x for x in self.schema.example if x not in self.setup.ignored]
            table = history_table([*history, *runs], inputs, self.schema.outcome_names)
            move = functools.partial(move, history=table)
        results = [
            move(points[p : p + 1], self._density(history, runs, beta[p : p + 1]), rng)
            for p in range(len(points))
        ]
        return np.concatenate([x for x, _ in results]), float(np.mean([x for _, x in results]))

    def predict(
        self, points: np.ndarray, history: Runs, actions: Columns, whole: bool = False
    ) -> Predictive:
        likelihood = self.likelihood if whole else self.scored
        return likelihood.predict(points, [*self.own, *history], actions)

    def check_predicts(self, user: str) -> None:
        if self.setup.rows is not None and not self.memoryless:
            raise OptionError(
                f"{user} cannot be used with ip.Rows whose rows depend on each other, since a "
                "row's noise cannot be told from its mean. For a Gaussian process, let the "
                "actions set a pm.Data instead. A series cannot be forecast here."
            )

    def process(self, history: Runs) -> Process | None:
        rows = self.likelihood
        if not isinstance(rows, DependentRows) or rows.rows.is_series:
            return None
        return Process(functools.partial(rows.moments, [*self.own, *history]), rows.noise)

    def log_prior(self, points: np.ndarray) -> np.ndarray:
        return self._density(()).value(points[None])[0]


def _restore(
    kind: type[ModelProblem], pickled: bytes, setup: Setup, tuning: tuple[int, ...]
) -> ModelProblem:
    problem = kind(pickled, setup, checked=True, additions=len(setup.levels))
    problem.tuning = tuning
    return problem
