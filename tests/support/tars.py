"""Other writers' tars, and what stock webdataset reads from them."""

import io
import tarfile

LONG = "deep/" * 30 + "x" * 80


def write_tar(path, members, format=tarfile.PAX_FORMAT, **options):
    """Members are (name, bytes), or (name, type, link target). Names may repeat."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w", format=format, **options) as archive:
        for name, data, *target in members:
            info = tarfile.TarInfo(name)
            info.mtime = 1.5  # Which PAX gives an extended header.
            if target:
                info.type, info.linkname, data = data, target[0], b""
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path


def pairs(numbers, prefix=""):
    """The members of samples whose fields follow from their number."""
    return [
        member
        for n in numbers
        for member in [
            (f"{prefix}{n:04d}.cls", b"%d" % (n % 7)),
            (f"{prefix}{n:04d}.txt", b"x" * n),
        ]
    ]


def stock(*paths):
    """The samples as webdataset gives them, without its notes on where they came from."""
    from webdataset.tariterators import group_by_keys, tar_file_expander

    streams = [{"url": str(path), "stream": io.BytesIO(path.read_bytes())} for path in paths]
    return [
        {name: value for name, value in sample.items() if name not in ("__url__", "__local_path__")}
        for sample in group_by_keys(tar_file_expander(streams))
    ]
