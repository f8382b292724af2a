"""Builds the compiled core. All other settings are in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

core = Extension(
    "shards.native._core",
    sources=sorted(glob("shards/native/*.c")),
    depends=sorted(glob("shards/native/*.h")),
    libraries=["jpeg", "m"],
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    extra_compile_args=[
        "-O3",
        "-fvisibility=hidden",
        "-fno-trapping-math",  # Or loops that compare floats would not become vector code.
        # These make Arm compute as x86 does: it would fuse a * b + c, and its char is unsigned.
        "-ffp-contract=off",
        "-fsigned-char",
    ],
    py_limited_api=True,
    optional=True,  # Without a compiler or the headers, everything takes the Python path.
)
setup(ext_modules=[core], options={"bdist_wheel": {"py_limited_api": "cp311"}})
