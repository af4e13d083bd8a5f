"""A rehearsal as a JSON file: its tables, column by column, with every digit."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pymc_infoplan.core.files import MAX_STUDY, has_content, read_bytes, replace_bytes
from pymc_infoplan.errors import FileError
from pymc_infoplan.storage.values import encode_value

KIND, VERSION = "pymc_infoplan rehearsal", 1
TABLES = ("records", "failures", "warnings", "seconds", "metrics", "histories")
VALUES = ("prob", "no_bounds")


def write_rehearsal(path: Path, parts: Mapping[str, Any], overwrite: bool) -> None:
    """Write the fields of a `Rehearsal`."""
    if has_content(path) and not overwrite:
        raise FileError(f"{path} exists. Choose another name, or pass overwrite=True.")
    saved = {x: _encode(parts[x]) for x in TABLES} | {x: encode_value(parts[x]) for x in VALUES}
    replace_bytes(path, json.dumps({"kind": KIND, "version": VERSION, **saved}).encode())


def read_rehearsal(path: Path) -> dict[str, Any]:
    """Return the fields of a `Rehearsal`."""
    content = read_bytes(path, MAX_STUDY)
    try:
        saved = json.loads(content)
        if saved["kind"] != KIND or saved["version"] > VERSION:
            raise ValueError(f"it is a {saved['kind']} of version {saved['version']}")
        return {x: _decode(saved[x]) for x in TABLES} | {x: saved[x] for x in VALUES}
    except (KeyError, TypeError, ValueError) as error:
        raise FileError(
            f"{path} is not a file from Rehearsal.save in this or an earlier release, or it is "
            f"damaged ({error!r})."
        ) from error


def _encode(table: pd.DataFrame) -> dict[str, Any]:
    index = [name for name in table.index.names if name is not None]
    flat = table.reset_index(drop=not index)
    return {"index": index, "columns": {name: encode_value(x.tolist()) for name, x in flat.items()}}


def _decode(saved: Mapping[str, Any]) -> pd.DataFrame:
    def column(values: list[Any]) -> pd.Series:
        cells = [np.array(x) if isinstance(x, list) else x for x in values]
        return pd.Series(cells, dtype=object if any(x is None for x in cells) else None)

    table = pd.DataFrame({name: column(x) for name, x in saved["columns"].items()})
    return table.set_index(saved["index"]) if saved["index"] else table
