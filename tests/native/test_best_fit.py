"""The core places documents as the Python path does, and declines sizes that cannot fit."""

import numpy as np
import pytest

from shards import native
from shards.reader.plan.sequences import best_fit


@pytest.mark.parametrize("length", [1, 2, 63, 64, 65, 128, 1000])
def test_both_paths_choose_the_same_sequences(length, monkeypatch):
    sizes = np.random.default_rng(length).integers(1, length + 1, 500)
    places = np.empty_like(sizes)
    assert native.core.best_fit(sizes, length, places)
    for wrong in (0, -1, length + 1):
        assert not native.core.best_fit(np.append(sizes[1:], wrong), length, places.copy())
    assert not native.core.best_fit(sizes, length, places[1:])
    monkeypatch.setattr(native, "core", None)
    assert (best_fit(sizes, length) == places).all()
