"""Reading and writing tables, protocols and score files."""

import os
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from pandas import DataFrame
else:
    DataFrame = Any  # pandas is slow to import

Tabular: TypeAlias = str | os.PathLike[str] | DataFrame
"""A file's path, or a table in memory."""
