"""Small sets in the layouts of the classic image sets, where torchvision looks for them.

Each writer takes torchvision's `root`, and returns the folder to convert.
"""

import gzip
import io
import pickle
import struct

import numpy as np

from tests.support.common import image_bytes
from tests.support.sources import lay_out

CIFAR_10_BATCHES = [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]


def noise(seed, *shape):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def class_names(count, prefix="class"):
    return [f"{prefix} {number}" for number in range(count)]


def idx_bytes(array):
    return struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes()


def write_mnist(root, count=12, *, name="MNIST", packed=False):
    files = {}
    for seed, prefix in enumerate(("train", "t10k")):
        files[f"{prefix}-images-idx3-ubyte"] = idx_bytes(noise(seed, count, 28, 28))
        files[f"{prefix}-labels-idx1-ubyte"] = idx_bytes(noise(seed, count) % 10)
    if packed:
        files = {f"{name}.gz": gzip.compress(data, mtime=0) for name, data in files.items()}
    return lay_out(root / name / "raw", files)


class _Python2Pickler(pickle._Pickler):
    """Writes text and bytes as Python 2's `str`."""

    def _save_string(self, value):
        data = value.encode("latin1") if isinstance(value, str) else value
        self.write(pickle.BINSTRING + struct.pack("<i", len(data)) + data)

    dispatch = pickle._Pickler.dispatch | {str: _save_string, bytes: _save_string}


def python2_pickle(value):
    buffer = io.BytesIO()
    _Python2Pickler(buffer, 2).dump(value)
    return buffer.getvalue().replace(b"cnumpy._core.", b"cnumpy.core.")


def write_cifar(root, count=4, *, classes=10, binary=False):
    """`count` images in each batch. Both versions hold the same images."""
    files = {}
    for seed, name in enumerate(CIFAR_10_BATCHES if classes == 10 else ["train", "test"]):
        data, fine = noise(seed, count, 3072), noise(seed + 10, count) % classes
        labels = {"coarse_labels": fine // 5, "fine_labels": fine}
        labels = {"labels": fine} if classes == 10 else labels
        if binary:
            files[f"{name}.bin"] = np.column_stack([*labels.values(), data]).tobytes()
        else:
            lists = {key: values.tolist() for key, values in labels.items()}
            files[name] = python2_pickle({"batch_label": name, "data": data, **lists})
    names = {"label_names": class_names(10)}
    if classes == 100:
        names = {"fine_label_names": class_names(100), "coarse_label_names": class_names(20, "kin")}
    if binary:
        for key, listed in names.items():
            files["batches.meta.txt" if classes == 10 else f"{key}.txt"] = (
                "\n".join(listed) + "\n\n"
            )
    else:
        files["batches.meta" if classes == 10 else "meta"] = python2_pickle(names)
    folders = {10: ("batches-py", "batches-bin"), 100: ("python", "binary")}
    return lay_out(root / f"cifar-{classes}-{folders[classes][binary]}", files)


def write_svhn(root, count=12, *, compressed=True, label_type=np.uint8):
    from scipy.io import savemat

    root.mkdir(parents=True, exist_ok=True)
    for seed, split in enumerate(("train", "test", "extra")):
        labels = ((np.arange(count) + seed) % 10 + 1).astype(label_type)
        arrays = {"X": noise(seed, 32, 32, 3, count), "y": labels[:, None]}
        savemat(root / f"{split}_32x32.mat", arrays, do_compression=compressed)
    return root


def write_stl10(root, count=5):
    files = {"class_names.txt": "\n".join(class_names(10)) + "\n", "fold_indices.txt": "0 1\n"}
    for seed, split in enumerate(("train", "test", "unlabeled")):
        files[f"{split}_X.bin"] = noise(seed, count, 3, 96, 96).tobytes()
        if split != "unlabeled":
            files[f"{split}_y.bin"] = (noise(seed, count) % 10 + 1).tobytes()
    return lay_out(root / "stl10_binary", files)


def write_lmdb(folder, records):
    import lmdb

    folder.mkdir(parents=True)
    with lmdb.open(str(folder), map_size=1 << 26) as opened, opened.begin(write=True) as writing:
        for key, data in records.items():
            writing.put(key, data)
    return folder


def write_lsun(root, count=6, *, names=("bedroom_train", "bedroom_val", "church_outdoor_train")):
    for place, name in enumerate(names):
        records = {
            noise(seed, 20).tobytes().hex().encode(): image_bytes(
                40 + seed % 7, 32, ("JPEG", "WEBP")[seed % 2], seed
            )
            for seed in range(place * count, (place + 1) * count)
        }
        write_lmdb(root / f"{name}_lmdb", records)
    return root
