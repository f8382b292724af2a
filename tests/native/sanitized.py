"""Puts the build that SHARDS_TEST_CORE names in the place of the installed core."""

import importlib.util
import os
import sys

if path := os.environ.get("SHARDS_TEST_CORE"):
    assert "shards.native" not in sys.modules, "The installed core has been loaded already."
    spec = importlib.util.spec_from_file_location("shards.native._core", path)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
