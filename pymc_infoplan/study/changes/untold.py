"""Attach to an error the measurement that `Planner.run` made and could not tell."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
import xarray as xr

from pymc_infoplan.errors import InfoplanError, InfoplanWarning


def attach_measurement(error: BaseException, action: dict[str, Any], outcome: Any) -> None:
    """Put a measurement in an error's text, with every digit, and in its attributes."""
    text = (
        "This measurement was made, and is not told. It is also in this error's .action and "
        ".outcome. When the cause is mended:\n"
        f"    tell({_in_full(action)!r}, {_in_full(outcome)!r})"
    )
    vars(error).update(action=action, outcome=outcome)
    if isinstance(error, InfoplanError | InfoplanWarning | KeyboardInterrupt):
        error.args = (f"{error}\n{text}".lstrip(),)
    else:
        error.add_note(text)  # other errors may give their arguments a meaning


def _in_full(value: Any) -> Any:
    """Return plain values, whose text is neither rounded nor cut short as that of an array is."""
    if isinstance(value, Mapping | pd.Series | pd.DataFrame | xr.Dataset):
        return {name: _in_full(item) for name, item in value.items()}
    if isinstance(value, xr.DataArray):
        value = value.to_numpy()
    if hasattr(value, "tolist"):
        value = value.tolist()
    return [_in_full(item) for item in value] if isinstance(value, list | tuple) else value
