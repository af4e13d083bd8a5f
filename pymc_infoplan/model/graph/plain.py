"""A PyMC model that is frozen, or lies inside another, as a plain `pm.Model`."""

from typing import Any

import pymc as pm

# PyMC 6 derives both Model and FrozenModel from BaseModel. Earlier releases have only Model.
ANY_MODEL = getattr(pm.model.core, "BaseModel", pm.Model)


def is_pymc_model(model: Any) -> bool:
    """Return whether an object is a PyMC model, frozen or not."""
    return isinstance(model, ANY_MODEL)


def plain_model(model: Any) -> pm.Model:
    """Return a model without a parent that lists the same variables, which are not copied."""
    plain = pm.Model(model.name, check_bounds=model.check_bounds, model=None)
    for name, part in vars(plain).items():
        if isinstance(part, dict):
            part.update(getattr(model, name))
        elif isinstance(part, list):
            part.extend(getattr(model, name))
    return plain
