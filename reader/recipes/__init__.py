"""Training pipelines that are ready in one call. docs/recipes.md gives options and outputs."""

from shards.reader.recipes.annotations import coco_ground_truth
from shards.reader.recipes.building import build_loader, register
from shards.reader.recipes.config import loader_from_config
from shards.reader.recipes.job import Job

__all__ = ["Job", "build_loader", "coco_ground_truth", "loader_from_config", "register"]
