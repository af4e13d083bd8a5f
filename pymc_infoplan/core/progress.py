"""A progress bar that appears only once the work has proved long."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich.progress import Progress, TimeElapsedColumn

PATIENCE_SECONDS = 2.0

Advance = Callable[[float], None]

_step: ContextVar[Advance] = ContextVar("step", default=lambda fraction: None)


@contextmanager
def progress(description: str, total: float, show: bool) -> Iterator[Advance]:
    """Yield a function that is called with each further amount of work done."""
    if not show:
        yield lambda amount: None
        return
    bars: list[Progress] = []  # most work ends sooner than one could be made
    started, done = time.monotonic(), 0.0
    due = started + PATIENCE_SECONDS

    def advance(amount: float) -> None:
        nonlocal done, due
        done += amount
        if time.monotonic() >= due:
            bars[:] = [bar] = bars or [_bar(description, total, started)]
            bar.update(bar.task_ids[0], completed=done, refresh=True)
            due = time.monotonic() + 0.2

    try:
        yield advance
    finally:
        for bar in bars:
            bar.live.stop()  # the bar's own `stop` leaves a blank line in a log


def _bar(description: str, total: float, started: float) -> Progress:
    """Return a running bar for work that began earlier, so that it can already give the time left.

    It is drawn only when work advances, so that it does not write over an experiment's own prompts.
    """
    columns = *Progress.get_default_columns(), TimeElapsedColumn()
    past = [started]
    bar = Progress(
        *columns,
        transient=True,
        auto_refresh=False,
        redirect_stdout=False,
        speed_estimate_period=math.inf,
        get_time=lambda: past[0] if past else time.monotonic(),
    )
    bar.advance(bar.add_task(description, total=total), 0)
    past.clear()
    bar.start()
    return bar


@contextmanager
def step_of(advance: Advance, amount: float) -> Iterator[None]:
    """Advance by `amount` over a step, whose inner loops may say how far they have `reached`."""
    done = 0.0

    def reach(fraction: float) -> None:
        nonlocal done
        before, done = done, max(done, fraction)
        advance((done - before) * amount)

    token = _step.set(reach)
    try:
        yield
    finally:
        _step.reset(token)
    reach(1.0)


def reached(fraction: float) -> None:
    """Say roughly how much of the present step is done. Only its end completes it."""
    _step.get()(min(fraction, 0.9))
