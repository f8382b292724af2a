"""The whole page: one file that loads nothing and runs nothing."""

import base64
import hashlib
from collections import Counter
from importlib.resources import files
from itertools import islice
from statistics import median

from shards.checks import counted
from shards.cli.common import amount
from shards.cli.preview import charts, fields
from shards.cli.preview.annotations import Names
from shards.cli.preview.cards import Card
from shards.cli.preview.drawing import COLOURS, MARKED_TILE, TINY, colour_class
from shards.cli.preview.gathering import Selection
from shards.cli.preview.markup import Content, Html, clip, definitions, note, tag
from shards.cli.preview.saving import SIGNATURE
from shards.format.manifest import Manifest, all_shards
from shards.writer.transforms.tokens.tokenizer import Tokenizer

_LISTED = 48  # The most fields, columns and entries of the metadata that are listed.


def render(found: Selection, tokenizer: Tokenizer | None) -> tuple[bytes, list[Card]]:
    """Return the page, and the cards of the samples on it."""
    names = Names(found.manifest.metadata)
    cards = [Card(sample, names, tokenizer) for sample in found.samples()]
    width, ratio = _tile_shape(cards)
    style = files(__package__).joinpath("style.css").read_text("utf-8")
    style += f":root{{--tile:{width}px;--ratio:{ratio}}}"
    style += "".join(f".{colour_class(n)}{{--mark:{each}}}" for n, each in enumerate(COLOURS))
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    policy = (
        f"default-src 'none'; img-src data:; media-src data:; style-src 'sha256-{digest}'; "
        "base-uri 'none'; form-action 'none'"
    )
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{found.name} · shards preview"),
        tag("style", Html(style)),
    )
    body = tag(
        "body",
        tag("header", tag("h1", found.name), _facts(found.manifest, names)),
        tag("main", _heading(found, cards), _samples(cards, ratio)),
        tag("aside", _charts(found, cards, names), _contents(found.manifest)),
    )
    return SIGNATURE + tag("html", head, body, lang="en").encode(), cards


def _tile_shape(cards: list[Card]) -> tuple[int, float]:
    """Return the least width and the aspect ratio of tiles that suit these images."""
    sizes = [card.picture.size for card in cards if card.picture] or [(1, 1)]
    ratio = round(min(max(median(width / height for width, height in sizes), 0.75), 2), 2)
    side = median(map(max, sizes))
    if any(card.is_table for card in cards):
        return 420, ratio
    if any(card.objects for card in cards):
        return MARKED_TILE, ratio
    return (110 if side <= TINY else 140 if side <= 2 * TINY else 200), ratio


def _facts(manifest: Manifest, names: Names) -> Html:
    counts = [counted(manifest.samples, "sample")]
    if names.classes:
        counts += [counted(len(names.classes), "class", "classes")]
    if names.categories:
        counts += [counted(len(names.categories), "category", "categories")]
    shards = all_shards(manifest)
    counts += [counted(len(shards), "shard"), amount(sum(shard.size for shard in shards))]
    parts = (each.partition(" ") for each in counts)
    return tag("ul", (tag("li", tag("b", number), " ", unit) for number, _, unit in parts))


def _heading(found: Selection, cards: list[Card]) -> Html:
    about = f"{len(cards):,} from {counted(found.blocks, 'block')}, seed {found.seed}"
    layers = sorted({layer for card in cards if card.picture for layer in card.picture.layers})
    switches = (
        tag("label", tag("input", type="checkbox", id=layer, checked=""), layer) for layer in layers
    )
    if not found.manifest.samples:
        about = "This dataset is empty."
    return tag("div", tag("h2", "Samples"), note(about), tag("div", switches), class_="heading")


def _samples(cards: list[Card], ratio: float) -> Html | None:
    if any(card.has_image for card in cards):
        return tag("div", (card.figure(ratio) for card in cards), class_="tiles")
    if not cards:
        return None
    columns = list(dict.fromkeys(column for card in cards for column in card.values))
    shown = columns[: 2 * _LISTED]
    titles = ["key", *(field if member is None else member for field, member in shown)]
    head = tag("thead", tag("tr", (tag("th", clip(title)) for title in titles)))
    table = tag("table", head, tag("tbody", (card.row(shown) for card in cards)))
    return tag("div", table, _more_note(len(columns) - len(shown)), class_="rows scroll")


def _charts(found: Selection, cards: list[Card], names: Names) -> Content:
    table = found.numeric_columns()
    shown = list(charts.of_index(table, names))
    if shown and len(table) < found.manifest.samples:
        shown += [note(f"Counted in {len(table):,} samples from across the index.")]
    if objects := Counter(label for card in cards for label in card.objects):
        shown.insert(0, charts.of_objects(objects, names))
    return shown


def _contents(manifest: Manifest) -> Content:
    metadata = {k: v for k, v in manifest.metadata.items() if not k.startswith("__")}
    lists = {
        "Fields": {name: counted(count, "sample") for name, count in manifest.fields.items()},
        "Index columns": manifest.columns,
        "Metadata": {name: fields.source(value, 120) for name, value in metadata.items()},
    }
    return [
        tag(
            "section",
            tag("h3", title),
            definitions((name, clip(text, 120)) for name, text in islice(pairs.items(), _LISTED)),
            _more_note(len(pairs) - _LISTED),
        )
        for title, pairs in lists.items()
        if pairs
    ]


def _more_note(count: int) -> Html | None:
    return note(f"and {count:,} more") if count > 0 else None
