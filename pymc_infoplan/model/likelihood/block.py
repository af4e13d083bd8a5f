"""The log likelihood of distinct runs of one shape, by the evaluator that suits their number.

The choice depends on the runs and their use alone, so a resumed study makes the same one.
"""

from dataclasses import dataclass

import numpy as np

from pymc_infoplan.model.graph.evaluate import once
from pymc_infoplan.model.graph.latents import CHUNK_ELEMENTS, in_chunks
from pymc_infoplan.model.graph.tape.tracing import Term, repays_tape
from pymc_infoplan.model.likelihood.functions import Functions


@dataclass(eq=False)
class Block:
    """A `Term` for R runs."""

    functions: Functions
    outcomes: np.ndarray  # (R, 1, Y)
    counts: np.ndarray  # (R,), how often each run was seen
    inputs: list[np.ndarray]  # each (R, ...)
    often: bool
    """Whether it will be evaluated many times, which repays a tape at any size."""

    @property
    def _width(self) -> int:
        return self.outcomes.size * (self.functions.nodes if self.functions.effects else 1)

    @once
    def _tape(self) -> Term | None:
        if not (self.often or repays_tape(len(self.functions.latents.initial), self._width)):
            return None
        return self.functions.tape(self.outcomes, self.counts, *self.inputs)

    @property
    def has_gradient(self) -> bool:
        return self._tape is not None or self.functions.gradient is not None

    def __call__(self, points: np.ndarray, gradient: bool) -> list[np.ndarray]:
        if self._tape is not None:
            return self._tape(points, gradient)
        functions = self.functions
        function = functions.gradient if gradient else functions.total
        assert function is not None
        size = max(8, CHUNK_ELEMENTS // (self._width + functions.width))
        return in_chunks(function, points, size, self.outcomes, self.counts, *self.inputs)
