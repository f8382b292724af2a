"""Put libjpeg-turbo and its licence into a wheel: python tools/repair_wheel.py WHEEL FOLDER

The licence is that of the system's package, from which the library comes.
"""

import shutil
import subprocess
import sys
import tempfile
from glob import glob
from pathlib import Path

_LICENCES = (
    "/usr/share/doc/libjpeg*turbo*/copyright",  # Debian and Ubuntu.
    "/usr/share/licenses/libjpeg-turbo/*",  # Fedora and its relatives, as in manylinux.
    "/usr/share/doc/libjpeg-turbo/README.ijg",
    "/opt/homebrew/opt/jpeg-turbo/share/doc/libjpeg-turbo/LICENSE.md",
    "/opt/homebrew/opt/jpeg-turbo/share/doc/libjpeg-turbo/README.ijg",
    "/usr/local/opt/jpeg-turbo/share/doc/libjpeg-turbo/LICENSE.md",
    "/usr/local/opt/jpeg-turbo/share/doc/libjpeg-turbo/README.ijg",
)


def main(wheel: str, folder: str) -> None:
    licences = [path for pattern in _LICENCES for path in sorted(glob(pattern))]
    if not licences:
        sys.exit(f"libjpeg-turbo's licence is in none of {', '.join(_LICENCES)}.")
    repair = ["delocate-wheel"] if sys.platform == "darwin" else ["auditwheel", "repair"]
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run([*repair, "--wheel-dir", scratch, wheel], check=True)
        (repaired,) = Path(scratch).glob("*.whl")
        subprocess.run(["wheel", "unpack", "--dest", f"{scratch}/open", repaired], check=True)
        (root,) = Path(scratch, "open").iterdir()
        # The core is optional when a user installs from source, but not here.
        if not any(root.rglob("_core.abi3.so")) or not any(root.rglob("libjpeg*")):
            sys.exit("The core was not built. Install a C compiler and libjpeg-turbo's headers.")
        notices = next(root.glob("*.dist-info")) / "licenses" / "libjpeg-turbo"
        notices.mkdir()
        for path in licences:
            shutil.copyfile(path, notices / Path(path).name)
        Path(folder).mkdir(parents=True, exist_ok=True)
        subprocess.run(["wheel", "pack", "--dest-dir", folder, root], check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
