"""Table structures, and LRC files of them, for the tests."""

import pickle

import numpy as np

from tests.support.common import image_bytes
from tests.support.sources import lay_out

LAYOUT = [[0, 0], [1, 2], [3, 4]]
BOXES = [(10, 5, 90, 15), (8, 22, 40, 32), (55, 24, 92, 34), (12, 42, 38, 52), None]


def table(layout=LAYOUT, boxes=BOXES):
    """A table for an image 100 wide and 60 high, as it is stored."""
    cells = [{"transcript": ["x"], "bbox": [*box]} if box else {"transcript": []} for box in boxes]
    body = list(range(1, len(layout)))
    return {"layout": layout, "cells": cells, "head_rows": [0], "body_rows": body}


def sized(data):
    return len(data).to_bytes(8) + data


def segment(payloads):
    body, index = b"", []
    for payload in payloads:
        index.append([len(body) + 16, len(payload)])
        body += sized(payload)
    return (len(body) + 8).to_bytes(8) + body + sized(pickle.dumps(index))


def record(name, described):
    """A table as Split, Embed and Merge pickles it."""
    layout = {"layout": np.array(described["layout"])} if "layout" in described else {}
    return pickle.dumps(described | layout | {"image_path": f"{name}.png"})


def write_lrc(folder, tables, sizes=None):
    """A cache of tables by name, with their images beside it."""
    files = {f"{name}.png": image_bytes(*(sizes or {}).get(name, (100, 60))) for name in tables}
    return lay_out(folder, files | {"t.lrc": segment(map(record, tables, tables.values()))})
