"""A Hugging Face tokenizer, loaded without running any code that comes with it."""

import json
import os
from typing import Any

import numpy as np

from shards.checks import from_extra
from shards.errors import OptionError
from shards.format import manifest
from shards.lazy import cached_property

from .special_tokens import SpecialTokens

# A lone tokenizer.json does not say which token ends a document. These are the usual names.
_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "<|im_end|>", "[SEP]")


class Tokenizer:
    """A fast tokenizer, given as a name on the Hub, a folder, a tokenizer.json or an object."""

    def __init__(self, given: Any, *, download: bool = True) -> None:
        if isinstance(given, str | os.PathLike):
            self.name = resolve_name(given)
            self.wrapper = _load(self.name, download)
        else:
            self.name, self.wrapper = getattr(given, "name_or_path", ""), given
        if not hasattr(self.wrapper, "backend_tokenizer"):
            raise OptionError(
                f"The tokenizer {self.name or given!r:.200} is not one of transformers' fast ones. "
                "Give a name on the Hub, a folder, or a tokenizer.json."
            )
        # Work on a copy, so that truncation and padding can be turned off.
        backend = self.wrapper.backend_tokenizer
        self.backend = type(backend).from_str(backend.to_str())
        self.backend.no_truncation()
        self.backend.no_padding()
        vocabulary = self.backend.get_vocab()
        names = (self.wrapper.eos_token, self.wrapper.sep_token, *_END_TOKENS)
        if (end := next((name for name in names if name in vocabulary), None)) is None:
            raise OptionError(
                f"The tokenizer {self.name!r} has no end token. Set eos_token in the "
                "tokenizer_config.json of its folder, and give that folder."
            )
        self.end_text: str = end
        self.end: int = vocabulary[end]
        self.size = max(vocabulary.values()) + 1
        self.dtype = np.min_scalar_type(self.size - 1)
        # A digest of the vocabulary, which stays the same when another release saves the tokenizer.
        self.digest = manifest.digest(json.dumps(sorted(vocabulary.items())).encode())

    def describe(self) -> dict[str, Any]:
        """Return what a dataset's metadata records about the tokenizer."""
        return {"name": self.name, "digest": self.digest, "size": self.size, "end_token": self.end}

    def stamp(self) -> str:
        """Return a digest of all that decides the tokens, for a rerun."""
        return manifest.digest(f"{self.backend.to_str()} {self.end}".encode())

    @cached_property
    def specials(self) -> SpecialTokens:
        return SpecialTokens(self.backend)


def _load(name: str, download: bool) -> Any:
    library = from_extra("transformers", "text")
    try:
        if os.path.isfile(name):
            return library.PreTrainedTokenizerFast(tokenizer_file=name)
        if os.path.isdir(name) and set(os.listdir(name)).isdisjoint(
            ("tokenizer_config.json", "config.json")
        ):
            return library.PreTrainedTokenizerFast(
                tokenizer_file=os.path.join(name, "tokenizer.json")
            )
        return library.AutoTokenizer.from_pretrained(
            name, trust_remote_code=False, local_files_only=not download
        )
    except Exception as error:  # The Hub's client and the parsers have errors of their own.
        raise OptionError(
            f"The tokenizer {name!r} cannot be loaded ({why_not_loaded(error)}). Give a name on "
            "the Hugging Face Hub, a folder, or a tokenizer.json."
        ) from None


def why_not_loaded(error: Exception) -> str:
    """Return the reason in an error of `from_pretrained`, on one line."""
    reason = " ".join(str(error).split())
    if "trust_remote_code" in reason:
        return "it needs code of its own, which is never run"
    return reason[:300]


def resolve_name(name: str | os.PathLike[str]) -> str:
    """Return the absolute path of a local file or folder. A name on the Hub stays as it is."""
    path = os.path.abspath(os.path.expanduser(name))
    return path if os.path.exists(path) else os.fspath(name)
