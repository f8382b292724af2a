"""Every benchmark in one run: `make benchmark DATA=folder`.

The results are kept after each part, beside those of earlier runs, so a part can be run again
alone. If a part fails, the others go on, and the exit status is 1.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import parts, reporting
from benchmarks.inputs import Inputs
from benchmarks.parts import PARTS
from tests.support.servers import DUMMY_AWS

# Each kind of real data, where it lies in DATA, and what it is.
_DATA = {
    "photos": ("imagenet", "a folder of JPEGs"),
    "coco": ("coco", "a COCO source"),
    "sounds": ("audio", "a folder with over 20 s of mono speech at 16 kHz"),
    "videos": ("video", "a folder with MP4 files"),
    "texts": ("text/c4_demo.jsonl", 'JSON Lines with a member "text"'),
    "chats": ("text/alpaca_en_demo.json", "a JSON array of chats"),
}
_NO_REPORTS = {
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
}


def _options() -> argparse.Namespace:
    listed = ", ".join(f"{name} ({part.seconds})" for name, part in PARTS.items())
    epilog = f"The parts, with their seconds on two cores: {listed}."
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__, epilog=epilog)
    parser.add_argument("data", type=Path, metavar="DATA", help="a folder of real files")
    for name, (place, what) in _DATA.items():
        parser.add_argument(f"--{name}", type=Path, help=f"{what} (DATA/{place})")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--chat-tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    names = {"choices": list(PARTS), "metavar": "PART"}
    parser.add_argument("--only", nargs="*", default=PARTS, help="with none, only report", **names)
    parser.add_argument("--skip", nargs="+", default=[], **names)
    parser.add_argument("--rounds", type=int, default=3, help="for the main rows")
    parser.add_argument("--scale", type=float, default=1, help="of the inputs, for a trial")
    parser.add_argument("--out", type=Path, default=Path("build/benchmark"))
    options = parser.parse_args()
    if options.rounds < 1 or options.scale <= 0:
        parser.error("--rounds and --scale must be positive.")
    for name, (place, what) in _DATA.items():
        path = (getattr(options, name) or options.data / place).resolve()
        if not path.exists():
            parser.error(f"{path} does not exist. Give {what} with --{name}.")
        setattr(options, name, path)
    return options


def _run(name: str, options: argparse.Namespace, shared: Path) -> dict[str, Any]:
    """A part's entry in results.json: how it was run, and its figures or its error."""
    settings = {n: getattr(options, n) for n in ("tokenizer", "chat_tokenizer", "rounds", "scale")}
    files = {kind: getattr(options, kind) for kind in _DATA}
    entry = {"setting": {"rounds": options.rounds, "scale": options.scale} | reporting.machine()}
    print(f"{name} ...", flush=True)
    start = time.perf_counter()
    with tempfile.TemporaryDirectory(dir=shared, ignore_cleanup_errors=True) as scratch:
        inputs = Inputs(**files, **settings, scratch=Path(scratch), shared=shared)
        try:
            entry["figures"] = parts.run(PARTS[name], inputs)
        except subprocess.SubprocessError as error:
            entry["error"] = str(error)
    entry["seconds"] = time.perf_counter() - start
    print(
        f"{name} {'FAILED after' if 'error' in entry else 'took'} {entry['seconds']:.0f} s",
        flush=True,
    )
    return entry


def main() -> None:
    options = _options()
    os.environ.update(DUMMY_AWS | _NO_REPORTS)
    os.environ.pop("OMP_NUM_THREADS", None)  # It would also take Arrow's threads from the peers.
    options.out.mkdir(parents=True, exist_ok=True)
    saved = options.out / "results.json"
    results = json.loads(saved.read_text()) if saved.exists() else {}
    chosen = [name for name in PARTS if name in options.only and name not in options.skip]
    with tempfile.TemporaryDirectory("-benchmark") as shared:
        for name in chosen:
            results[name] = _run(name, options, Path(shared))
            saved.write_text(json.dumps(results, indent=1))
    results = {name: results[name] for name in PARTS if name in results}
    (options.out / "report.md").write_text(report := reporting.markdown(results))
    print(f"\n{report}")
    reporting.chart(results, options.out / "performance.svg")
    if failed := [name for name in chosen if "error" in results[name]]:
        sys.exit(f"Some parts failed. Run them again with --only {' '.join(failed)}")


if __name__ == "__main__":
    main()
