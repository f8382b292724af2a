"""Finding the rows that meet an Arrow expression, for `filter` and for `Editor.delete`."""

import re
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shards.errors import OptionError
from shards.format.names import Names


def meeting(
    condition: pc.Expression,
    names: list[str],
    read: Callable[[list[str]], pa.Table],
    count: int,
    datasets: Sequence[Names],
) -> np.ndarray:
    """Return those of `count` rows that meet a condition. `read` gives columns among `names`."""
    text, used = str(condition), columns_in(condition, names)
    for name in re.findall(r"\b(?:key|cls)\b", re.sub(r'"(?:[^"\\]|\\.)*"', "", text)):
        for dataset in datasets:
            dataset.check_unambiguous(name)
    table, numbers = read(used), pa.array(np.arange(count))
    table = table.append_column("__row__", numbers) if used else pa.table({"__row__": numbers})
    try:
        return np.sort(table.filter(condition)["__row__"].to_numpy())
    except (pa.ArrowException, TypeError) as error:
        raise OptionError(
            f"Cannot filter by {condition}: {str(error).splitlines()[0].partition(' in ')[0]}. "
            f"The index has {', '.join(names)}."
        ) from None


def columns_in(condition: pc.Expression, names: list[str]) -> list[str]:
    """Return the columns that an expression uses. Arrow tells that only in its printed form."""
    text = str(condition)
    return [name for name in names if re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text)]
