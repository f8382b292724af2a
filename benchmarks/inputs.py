"""What every part of the benchmark is given."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """The real files, the folders to work in, and how much to measure.

    `scratch` is the part's own folder, and is removed after it. `shared` lasts for the whole run,
    and holds the datasets that several parts read.
    """

    photos: Path
    coco: Path
    sounds: Path
    videos: Path
    texts: Path
    chats: Path
    tokenizer: str
    chat_tokenizer: str
    scratch: Path
    shared: Path
    rounds: int
    scale: float

    def scaled(self, count: int, least: int = 1) -> int:
        """The size of an input that has `count` items in a full run."""
        return max(round(count * self.scale), least)
