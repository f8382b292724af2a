"""Repeat recorded calls with the installed core and with another, and compare every byte.

python -m tests.native.arm CALLS OTHER_CORE OTHER_PYTHON ...

Both replay the calls, so whatever the recording has simplified is the same for both. A function
counts as compared only if it has accepted some input.
"""

import inspect
import os
import reprlib
import subprocess
import sys
from collections import Counter
from subprocess import PIPE

import numpy as np

from shards import native
from tests.native.arm import calls

_SHOWN_FAULTS = 5  # Of each function.


def outcomes(python, core, path):
    """What each call gives with this core.

    The coefficients of a damaged JPEG overflow in libjpeg's inverse DCT, and do so differently in
    each processor's vector code. So tests with "damage" or "fuzz" in their names get its plain C.
    """
    for is_damaged in (False, True):
        program = f"from {calls.__name__} import replay; replay({core!r}, {path!r}, {is_damaged})"
        settings = os.environ | {"JSIMD_FORCENONE": str(int(is_damaged))}
        with subprocess.Popen([*python, "-c", program], stdout=PIPE, env=settings) as process:
            yield from calls.unpickled(process.stdout)
        if process.returncode:
            yield None, None, False, f"the exit status {process.returncode}"


def difference(ours, theirs):
    """Words for the first place where two outcomes differ."""
    if type(ours) is type(theirs) and isinstance(ours, tuple | list | dict | bytes):
        if isinstance(ours, dict):
            return difference(list(ours.items()), list(theirs.items()))
        if len(ours) == len(theirs) and isinstance(ours, bytes):
            gaps = np.frombuffer(ours, np.uint8).astype(int) - np.frombuffer(theirs, np.uint8)
            return f"{np.count_nonzero(gaps)} of {len(ours)} bytes, by up to {abs(gaps).max()}"
        for one, other in zip(ours, theirs, strict=False):
            if one != other:
                return difference(one, other)
    return f"{reprlib.repr(ours)} here, and {reprlib.repr(theirs)} there"


def main(path, other_core, *other_python):
    made, accepted, faults = Counter(), Counter(), Counter()
    here = outcomes([sys.executable], native.core.__file__, path)
    there = outcomes(other_python, other_core, path)
    for (function, test, is_accepted, ours), (ran, *_, theirs) in zip(here, there, strict=True):
        if function is None:
            sys.exit(f"The replay with the installed core ended with {ours}.")
        if ran is None:
            sys.exit(f"The other core ended with {theirs} in {function}, called by {test}.")
        made[function] += 1
        accepted[function] += is_accepted
        if ours != theirs:
            faults[function] += 1
            if faults[function] <= _SHOWN_FAULTS:
                print(f"{function} differs in {test}: {difference(ours, theirs)}")
    names = [name for name, _ in inspect.getmembers(native.core, inspect.isbuiltin)]
    for name in names:
        print(f"{name}: {made[name]} calls, {accepted[name]} accepted, {faults[name]} different")
    if missing := [name for name in names if not accepted[name]]:
        sys.exit(f"Not compared: {', '.join(missing)}. Call each in a test in tests/native.")
    if faults:
        sys.exit(f"The two cores differ in {', '.join(faults)}.")
    print(f"The two cores agree in all {made.total():,} calls.")


if __name__ == "__main__":
    main(*sys.argv[1:])
