"""HTML for notebooks. Whatever users named stays text."""

from collections.abc import Mapping
from functools import partial
from html import escape

import pandas as pd

from pymc_infoplan.core.display import cell_text

WHOLE_TABLE, MAX_ROWS = 32, 10
"""A table of up to the first number of rows is shown whole. Of a longer one, the second are."""


def summary(headline: str, tables: Mapping[str, pd.DataFrame], note: str = "") -> str:
    """Return a headline, a note, and each table that has rows under its caption."""
    parts = [f"<p><strong>{escape(headline)}</strong>{'<br>' * bool(note)}{escape(note)}</p>"]
    for caption, table in tables.items():
        if len(table):
            html = table_html(table, WHOLE_TABLE if len(table) <= WHOLE_TABLE else MAX_ROWS)
            parts.append(f'<p style="margin-bottom:0">{escape(caption)}</p>{html}')
    # These classes keep Jupyter and Sphinx from reading $...$ in a label as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def table_html(table: pd.DataFrame, max_rows: int | None, digits: int = 4) -> str:
    """Return a table as HTML; whole, unless it has more than `max_rows`."""
    with pd.option_context("display.max_colwidth", None):
        columns = max_rows and 16
        return _texts(table, digits).to_html(max_rows=max_rows, max_cols=columns, border=0)


def table_text(table: pd.DataFrame) -> str:
    """Return a table as plain text."""
    return _texts(table, 4).to_string(max_rows=WHOLE_TABLE, min_rows=MAX_ROWS)


def _texts(table: pd.DataFrame, digits: int) -> pd.DataFrame:
    texts = table.astype(object).map(partial(cell_text, digits=digits), na_action="ignore")
    return texts.where(texts.notna(), "")
