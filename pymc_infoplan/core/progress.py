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
    # Drawn only when work advances, so that it does not write over an experiment's own prompts.
    columns = *Progress.get_default_columns(), TimeElapsedColumn()
    bar = Progress(
        *columns,
        transient=True,
        auto_refresh=False,
        redirect_stdout=False,
        speed_estimate_period=math.inf,
    )
    task = bar.add_task(description, total=total)
    bar.advance(task, 0)  # so that the first advance already gives the time left
    due = time.monotonic() + PATIENCE_SECONDS

    def advance(amount: float) -> None:
        nonlocal due
        bar.advance(task, amount)
        if time.monotonic() >= due:
            bar.start()
            bar.refresh()
            due = time.monotonic() + 0.2

    try:
        yield advance
    finally:
        bar.live.stop()  # the bar's own `stop` leaves a blank line in a log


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
