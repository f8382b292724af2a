"""A folder of text files, each of which is one document to tokenise."""

import posixpath
from collections import Counter
from collections.abc import Iterator
from functools import partial

from shards.errors import OptionError, SampleError, SourceError
from shards.format import tokens
from shards.storage import Entry, Storage, listing

from ..files import names, splitting, text_lines
from ..files.source_files import Files
from ..jobs import tasks
from ..jobs.tasks import Item, Problem, Record
from ..options import Options
from ..source import Source, Split
from ..transforms.tokens.documents import schema_with
from ..transforms.tokens.texts import Texts
from ..transforms.tokens.tokenizer import Tokenizer
from . import Format

_EXTENSIONS = ("txt", "text", "md", "rst")
_PAPERS = ("readme", "license", "licence", "copying")
_ITEM_BYTES = 256 << 10


def documents(files: Files) -> list[Entry]:
    """Find the text files, except a README or a licence."""
    plain = {entry: names.uncompressed(entry.name) for entry in files.entries}
    found = [
        entry
        for entry, name in plain.items()
        if names.extension(name) in _EXTENSIONS
        and posixpath.basename(names.stem(name)).lower() not in _PAPERS
    ]
    return sorted(found, key=lambda entry: listing.natural(entry.name))


def read(files: Files, options: Options) -> Source:
    """Make a document for each file, keyed by its path without the extension."""
    if options.tokenizer is None:
        raise OptionError("Text files are converted to tokens. Give --tokenizer.")
    if not (found := documents(files)):
        raise SourceError(f"{files.storage.url()} has no file that ends in .txt, .md or .rst.")
    tokenizer, entries = Tokenizer(options.tokenizer), {entry.name: entry for entry in found}
    made = []
    for split, group in splitting.by_split(files, entries, "documents").items():
        made.append(
            Split(
                name=split,
                items=_items(files.storage, [entries[name] for name in group]),
                make=partial(
                    _make, files.storage, Texts(tokenizer), Options(encoding=options.encoding)
                ),
                count=len(group),
                metadata={tokens.METADATA: tokenizer.describe()},
                schema=schema_with({}),
                stamp=tokenizer.stamp(),
            )
        )
    return Source(format="text", splits=made)


def _items(storage: Storage, entries: list[Entry]) -> Iterator[Item]:
    """Yield several files at a time, for the tokenizer to encode as a batch."""
    stems = [names.stem(names.uncompressed(entry.name)) for entry in entries]
    counts = Counter(stems)
    singles = (
        Item(
            storage.url(entry.name),
            entry.size + 1024,
            (entry.name, stem if counts[stem] == 1 else entry.name),
        )
        for entry, stem in zip(entries, stems, strict=True)
    )
    for group in tasks.cut(singles, _ITEM_BYTES):
        size, values = sum(item.size for item in group), [item.value for item in group]
        yield Item(group[0].where, size, values, len(group))


def _make(
    storage: Storage, encoder: Texts, options: Options, files: list[tuple[str, str]]
) -> Iterator[Record | Problem]:
    texts = {}
    for name, key in files:
        try:
            typed = "".join(text_lines.read(storage, name, options, 1 << 20))
            texts[key] = encoder.prepare(typed.replace("\r\n", "\n").replace("\r", "\n"))
        except (SampleError, SourceError) as error:
            yield Problem(storage.url(name), str(error).removeprefix(f"{storage.url(name)}, "))
    for key, encoded in zip(texts, encoder.encode(list(texts.values())), strict=True):
        yield {"__key__": key, tokens.FIELD: encoded}, {tokens.COLUMN: len(encoded)}


FORMAT = Format(
    name="text",
    priority=100,
    evidence="--tokenizer is given, and most files are text",
    recognise=lambda files, options: options.tokenizer is not None and bool(documents(files)),
    read=read,
    options=("tokenizer",),
    claimed=lambda files, options: [entry.name for entry in documents(files)],
)
