"""A map-style torch dataset as a source. Each value's type says which field it fills."""

from collections.abc import Iterator, Mapping
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

from PIL import Image

from shards.errors import SampleError, ShardsError, SourceError
from shards.format import codecs, images, label_maps

from .jobs.tasks import Item, Problem, Record
from .options import Options
from .source import Source, Split, picture
from .transforms.shuffling import shuffle_rank

_PROBES = 8
_ITEM_SAMPLES = 16


def read(dataset: Any, options: Options) -> Source:
    """Make a sample of each item, keyed by its number, and shuffled as an image folder is."""
    count = len(dataset)
    probes = [made for n in range(0, count, count // _PROBES + 1) for made in _make(dataset, [n])]
    samples = [made[0] for made in probes if not isinstance(made, Problem)]
    size = sum(map(_tar_bytes, samples)) // max(len(samples), 1)
    order = list(range(count))
    if options.shuffle is not False:
        order.sort(key=lambda number: shuffle_rank(str(number), options.seed))
    step = min(max((1 << 20) // max(size, 1), 1), _ITEM_SAMPLES)
    runs = (order[at : at + step] for at in range(0, count, step))
    metadata: dict[str, Any] = {}
    if (
        classes := getattr(_innermost(dataset, 0)[0] if count else None, "classes", None)
    ) is not None:
        metadata["classes"] = list(map(str, classes))
    if any(label_maps.FIELD in sample for sample in samples):
        metadata[label_maps.METADATA] = [label_maps.FIELD]
    split = Split(
        name="",
        items=(Item(f"dataset[{run[0]}]", size * len(run), run, len(run)) for run in runs),
        make=partial(_make, dataset),
        count=count,
        metadata=metadata,
    )
    return Source(
        format="torch", splits=[split], unreadable=type(dataset).__name__, is_shuffled=True
    )


def _tar_bytes(sample: Mapping[str, Any]) -> int:
    values = (getattr(v, "data", v) if f == images.MAIN else v for f, v in sample.items())
    return sum(1024 + len(value) for value in values)


def _innermost(dataset: Any, number: int) -> tuple[Any, int]:
    """Look through `Subset`s, such as those of `random_split`."""
    while type(dataset).__name__ == "Subset":
        dataset, number = dataset.dataset, dataset.indices[number]
    return dataset, number


def _get_item(dataset: Any, number: int) -> Any:
    """Get an item. From a plain ImageFolder, take the file's bytes without decoding them."""
    inner, inner_number = _innermost(dataset, number)
    plain = type(inner).__getitem__.__qualname__ == "DatasetFolder.__getitem__"
    if plain and inner.transform is None and inner.loader.__name__ == "default_loader":
        path, label = inner.samples[inner_number]
        return picture(Path(path).read_bytes()), (inner.target_transform or int)(label)
    return dataset[number]


def _make(dataset: Any, numbers: list[int]) -> Iterator[Record | Problem]:
    for number in numbers:
        try:
            yield _sample_of(_get_item(dataset, number), number), None
        except Exception as error:  # The dataset is the user's code.
            reason = str(error) if isinstance(error, ShardsError) else f"it raised {error!r}"
            yield Problem(f"dataset[{number}]", reason)


def _sample_of(item: Any, number: int) -> dict[str, Any]:
    sample: dict[str, Any] = {"__key__": f"{number:09d}"}
    values = item if isinstance(item, list | tuple) and type(item).__name__ != "Picture" else [item]
    for name, value in item.items() if isinstance(item, Mapping) else enumerate(values):
        if name == "__key__":
            sample[name] = value
        elif value is not None:
            field, value = _choose_field(name, value, sample)
            if field in sample:
                raise SourceError(f"two of its values would fill the field {field!r}")
            sample[field] = value if field == images.MAIN else codecs.encode(field, value)
    return sample


def _choose_field(name: str | int, value: Any, taken: Mapping[str, Any]) -> tuple[str, Any]:
    """Return the field for a member of a dict or of a tuple, and the value to store in it."""
    if getattr(value, "shape", None) == ():
        value = value.item()
    word = str(name).lower()

    def named(extension: str, *usual: str) -> str:
        plain = extension not in taken and (isinstance(name, int) or word in (extension, *usual))
        return extension if plain else f"{word}.{extension}".removeprefix(f"{extension}.")

    if isinstance(value, Image.Image):
        is_mask = isinstance(name, int) and images.MAIN in taken and value.mode in label_maps.MODES
        if is_mask or word in ("mask", "segmentation"):
            return label_maps.FIELD, value
        if images.MAIN in taken:
            return f"{word}.png", value
        value = picture(_bytes_of(value))
    if type(value).__name__ == "Picture":
        return images.MAIN, value
    if isinstance(value, bytes):
        return (word if isinstance(name, str) else named("bin")), value
    if isinstance(value, Integral) and not isinstance(value, bool):
        return named("cls", "label", "class", "target", "y"), int(value)
    if isinstance(value, str):
        return named("txt", "text", "caption"), value
    return named("npy" if hasattr(value, "shape") else "json"), value


def _bytes_of(image: Image.Image) -> bytes:
    """Return the file that an image was opened from, or a PNG if it may have been changed."""
    if data := images.file_of(image):
        return data
    try:
        return images.lossless(image)
    except OSError as error:
        raise SampleError(f"its image cannot be stored ({error})") from None
