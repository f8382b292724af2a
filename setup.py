"""Builds the compiled core. All other settings are in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

core = Extension(
    "shards.native._core",
    sources=sorted(glob("shards/native/*.c")),
    depends=sorted(glob("shards/native/*.h")),
    libraries=["jpeg", "m"],
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    # Floats must give the same bytes on every processor, and loops that compare them vectorise.
    extra_compile_args=["-O3", "-fvisibility=hidden", "-ffp-contract=off", "-fno-trapping-math"],
    py_limited_api=True,
    optional=True,  # Without a compiler or the headers, everything takes the Python path.
)
setup(ext_modules=[core], options={"bdist_wheel": {"py_limited_api": "cp311"}})
