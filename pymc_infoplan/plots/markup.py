"""HTML for notebooks. Whatever users named stays text."""

from collections.abc import Mapping
from html import escape

import numpy as np
import pandas as pd

MAX_ROWS = 10


def summary(headline: str, tables: Mapping[str, pd.DataFrame], note: str = "") -> str:
    """Return a headline, a note, and each table that has rows under its caption."""
    parts = [f"<p><strong>{escape(headline)}</strong>{'<br>' * bool(note)}{escape(note)}</p>"]
    for caption, table in tables.items():
        if len(table):
            texts = table.astype(object).map(_text, na_action="ignore")
            html = texts.to_html(max_rows=MAX_ROWS, max_cols=16, na_rep="", border=0)
            parts.append(f'<p style="margin-bottom:0">{escape(caption)}</p>{html}')
    # These classes keep Jupyter and Sphinx from reading $...$ in a label as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _text(value: object) -> str:
    if isinstance(value, np.ndarray):
        return np.array2string(value, precision=3, threshold=8, separator=", ").replace("\n", "")
    return f"{value:.4g}" if isinstance(value, float) else str(value)
