"""Convert, stream and resume with the installed package. Run it outside the checkout."""

import sys
import tempfile
from importlib.resources import files
from itertools import islice
from pathlib import Path

import shards
from shards import native
from shards.cli.demo.drawing import draw_set


def main() -> None:
    assert Path(shards.__file__).is_relative_to(sys.prefix), f"{shards.__file__} is not installed"
    assert native.core is not None, native.status()
    assert files("shards.native").joinpath("_core.pyi").is_file()
    assert files("shards.cli.preview").joinpath("style.css").is_file()
    with tempfile.TemporaryDirectory() as name:
        draw_set(Path(name, "photos"), 48)
        shards.convert(f"{name}/photos", f"{name}/data")
        stream = shards.Stream(f"{name}/data", batch_size=8, shuffle=True, fields=("image", "cls"))
        stream = stream.decode(shards.RandomResizedCrop(32))
        loader, resumed = (shards.Loader(stream, 2, device="cpu") for _ in range(2))
        batches = list(islice(loader, 2))
        resumed.load_state_dict(loader.state_dict())
        keys = [key for batch in (*batches, *resumed) for key in batch["__key__"]]
        assert len(keys) == len(set(keys)) == len(shards.Dataset(f"{name}/data"))
    maps = Path("/proc/self/maps")
    used = {word for word in maps.read_text().split() if "libjpeg" in word} if maps.exists() else ()
    print(f"{len(keys)} samples came once each. {native.status()}", *sorted(used), sep="\n  ")


if __name__ == "__main__":
    main()
