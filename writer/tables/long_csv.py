"""Python's CSV reader, for long cells.

Its limit on a cell's length belongs to the module. We raise that of an instance of our own, so that
the user's program keeps the usual one.
"""

import _csv
import importlib.util
from typing import Any

_CELL_CHARACTERS = 1 << 26

_spec: Any = _csv.__spec__
_private_csv: Any = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(_private_csv)
_private_csv.field_size_limit(_CELL_CHARACTERS)

reader, Error = _private_csv.reader, _private_csv.Error
