"""Which versions a state was stored with, so that a refusal can name the one to open."""

from collections.abc import Mapping, Sequence

from shards.format import manifest

from ..dataset.store import Store


def versions_of(stores: Sequence[Store], mixed: bool) -> dict[str, int]:
    """The version of each store that has had more than one."""
    numbers = {name: store.manifest.revision or 1 for name, store in _named(stores, mixed).items()}
    return {name: number for name, number in numbers.items() if number > 1}


def advice(stores: Sequence[Store], mixed: bool, stored: Mapping[str, int]) -> str:
    """Sentences on the first stores that are at another version than a state's."""
    sentences = [
        f" If the state is from {store.storage.url()}, it was stored with version {then}, and this "
        f"is version {now}: open it with shards.Dataset(url, version={then})."
        for name, store in _named(stores, mixed).items()
        if (then := stored.get(name, 1)) != (now := store.manifest.revision or 1)
    ]
    return "".join(sentences[:5])


def _named(stores: Sequence[Store], mixed: bool) -> dict[str, Store]:
    """A mix's sources may change places. No name holds a URL, which can differ between ranks."""
    return {
        manifest.lineage_of(store.manifest) if mixed else str(number): store
        for number, store in enumerate(stores)
    }
