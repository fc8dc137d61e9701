"""Reads rows of data for every command that takes them.

`sources` finds the files, `containers` reads their records, and `shapes` makes a `Row` of each record.
"""

from specjax.data.rows import BadRow, Row, RowError
from specjax.data.sources import Data, open_data
from specjax.data.tally import Tally

__all__ = ["BadRow", "Data", "Row", "RowError", "Tally", "open_data"]
