"""Training pipelines that are ready in one call. docs/recipes.md gives options and outputs."""

from .annotations import coco_ground_truth
from .building import build_loader, register
from .config import loader_from_config
from .job import Job

__all__ = ["Job", "build_loader", "coco_ground_truth", "loader_from_config", "register"]
