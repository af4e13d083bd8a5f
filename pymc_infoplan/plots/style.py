"""What the pictures share: labels that stay text, axes for an input, and legends clear of data."""

import textwrap
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

MAX_TICKS = 40
ABOVE: dict[str, Any] = {"frameon": False, "fontsize": "small", "ncols": 4, "borderaxespad": 0}
ABOVE |= {"loc": "lower right", "bbox_to_anchor": (1, 1)}
"""A legend of a few fixed words, in a line over its axes."""
LEGEND_INCHES = 1.8
"""The width that a figure adds for a legend beside it."""


def literal(label: Any, most: int = 44) -> str:
    """Return a label as Matplotlib shows it unchanged, but for its length."""
    text = str(label)
    return (text if len(text) <= most else f"{text[: most - 1]}…").replace("$", r"\$")


def wrapped(label: Any, width: int) -> str:
    """Return a `literal` label on up to three lines."""
    lines = textwrap.wrap(str(label), width, max_lines=3, placeholder="…")
    return "\n".join(literal(line, width) for line in lines)


def legend_beside(owner: Any, handles: Iterable[Any], labels: Iterable[Any], **more: Any) -> None:
    """Put users' labels to the right of axes, or of a whole figure, which grows to hold them."""
    entries = list(handles), [wrapped(label, 28) for label in labels]
    more |= {"frameon": False, "fontsize": "small", "alignment": "left"}
    if owner is owner.figure:
        box = owner.legend(*entries, loc="outside right upper", **more).get_window_extent()
        owner.set_figheight(max(owner.get_figheight(), box.height / owner.dpi + 0.2))
    else:
        owner.legend(*entries, loc="upper left", bbox_to_anchor=(1.02, 1), borderaxespad=0, **more)


def axis_scale(values: np.ndarray) -> str:
    """Return "log" for values that crowd at the low end of a wide range, as dilutions do."""
    low, high = values.min(), values.max()
    crowded = low > 0 and high > 50 * low and np.median(np.unique(values)) < 0.2 * high
    return "log" if crowded else "linear"


def places_on(ax: Any, axis: str, everything: pd.Series) -> np.ndarray:
    """Label an axis for an input, and return where its values lie on it."""
    ax.set(**{f"{axis}label": literal(everything.name)})
    if everything.dtype.kind in "iuf":
        ax.set(**{f"{axis}scale": axis_scale(everything.to_numpy())})
        return everything.to_numpy()
    codes, levels = pd.factorize(everything[::-1])
    step, last = -(-len(levels) // MAX_TICKS), len(levels) - 1
    ticks = np.arange(0, len(levels), step)
    texts = [literal(x, 24) for x in levels[ticks]]
    crowded = axis == "x" and len(texts) * max(map(len, texts)) > 30
    slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor", "fontsize": "small"}
    getattr(ax, f"set_{axis}ticks")(last - ticks, texts, **slant if crowded else {})
    limits = (-0.6, last + 0.6)
    ax.set(**{f"{axis}lim": limits if axis == "x" else limits[::-1]})
    return np.asarray(last - codes[::-1])
