"""One sample, cut down to what the page shows of it."""

from itertools import islice
from typing import Any

from shards.checks import counted
from shards.cli.preview import annotations, fields, recordings, token_text
from shards.cli.preview.annotations import Names, Table
from shards.cli.preview.drawing import Picture, colour_class
from shards.cli.preview.markup import Content, Html, clip, definitions, note, tag
from shards.errors import SampleError
from shards.format import images, label_maps, media, tokens
from shards.format.blocks import Sample
from shards.storage.listing import natural
from shards.writer.transforms.tokens.tokenizer import Tokenizer

_SIDE, _TABLE_SIDE, _EXTRA_SIDE = 512, 900, 128
# The most fields, JSON members, captions and characters of source that are shown.
_FIELDS, _MEMBERS, _CAPTIONS, _SOURCE = 16, 40, 5, 2000


class Card:
    """What the page shows of one sample. It keeps no bytes, so many cards take little memory."""

    def __init__(self, sample: Sample, names: Names, tokenizer: Tokenizer | None = None) -> None:
        self.key: str = sample["__key__"]
        self.problems: list[str] = []
        self.picture: Picture | None = None
        self.objects: list[str] = []
        self.is_table = False
        # By field and, for the members of `json`, by member.
        self.values: dict[tuple[str, str | None], Content] = {}
        self._caption: Content = None
        self._notes: list[Content] = []
        self._more: list[Content] = []

        stored = {name: data for name, data in sample.items() if name != "__key__"}
        main = media.IMAGE.main_field(stored)
        self.has_image = main is not None
        mask = next((name for name in names.masks if name in stored and name != main), None)
        others = sorted(
            stored.keys() - {main, mask},
            key=lambda n: (n not in ("cls", "txt", "json"), natural(n)),
        )
        decoded = {name: self._decode(name, stored[name]) for name in others[:_FIELDS]}
        if len(others) > _FIELDS:
            self._notes += [note(f"{counted(len(others) - _FIELDS, 'more field')} not shown")]
        if isinstance(decoded.get("cls"), int):
            decoded["cls"] = tag("span", names.of_class(decoded["cls"]), class_="class")
        for side in ("", *tokens.SIDES):
            token_fields = side + tokens.FIELD, side + tokens.MASK
            if tokenizer and (
                text := token_text.render(tokenizer, *map(decoded.get, token_fields))
            ):
                self.values[side.removesuffix(".") or "text", None] = text
                decoded = {
                    name: value for name, value in decoded.items() if name not in token_fields
                }
        self._failure: Content = note("No image")
        if main and self._annotate(main, stored[main], decoded.get("json"), names):
            del decoded["json"]
        if mask and self.picture:
            self.values[mask, None] = self._paint_mask(self.picture, mask, stored, names)
        for name, value in decoded.items():
            if name == "json" and isinstance(value, dict) and value:
                self._add_json_members(value, decoded.get("txt"))
            else:
                self.values[name, None] = fields.show(value)

    def _decode(self, field: str, data: bytes) -> Any:
        try:
            if images.is_image(field):
                return Picture(data, _EXTRA_SIDE).image(clip(field))
            if recordings.is_recording(field):
                return recordings.render(field, data)
            return fields.decode(field, data)
        except SampleError as error:
            return self._report_undecodable(field, error)

    def _paint_mask(self, picture: Picture, field: str, stored: Sample, names: Names) -> Content:
        """Draw a mask over the picture, and return the legend of its colours."""
        try:
            colours = picture.paint_labels(label_maps.decode(stored[field]))
        except SampleError as error:
            return self._report_undecodable(field, error)
        if names.categories:  # A panoptic mask's labels are segment ids, which need no legend.
            return note(counted(len(colours), "segment"))
        key = [
            tag("span", names.of_class(label), class_=f"swatch {colour_class(colour)}")
            for label, colour in islice(colours.items(), _MEMBERS)
        ]
        return key or note("Only label 0")

    def _report_undecodable(self, field: str, error: SampleError) -> Html:
        self.problems.append(f"{clip(field)} cannot be decoded: {clip(str(error), 200)}")
        return tag("p", self.problems[-1], class_="problem")

    def _add_json_members(self, row: dict[str, Any], text: Any) -> None:
        for name, value in islice(row.items(), _MEMBERS):
            if text is None or value != text:
                self.values["json", name] = fields.show(value)
        if len(row) > _MEMBERS:
            self.values["json", "…"] = note(f"{len(row) - _MEMBERS:,} more")

    def _annotate(self, field: str, data: bytes, value: Any, names: Names) -> bool:
        """Make the picture with its marks, and return whether `value` holds known annotations."""
        table = annotations.checked(value, Table)
        marks = annotations.cells(table) if table else names.objects(value)
        self.is_table = table is not None
        left_out = 0
        try:
            self.picture = Picture(data, _TABLE_SIDE if table else _SIDE)
            left_out = self.picture.draw(marks)
        except SampleError as error:
            self._failure = self._report_undecodable(field, error)
        if table:
            columns = max(map(len, table.layout), default=0)
            size = f"{counted(len(table.layout), 'row')}, {counted(columns, 'column')}"
            self._more += [_collapsible(size, fields.grid(table))]
        elif marks or (isinstance(value, dict) and value.get("annotations") == []):
            self.objects = [mark.label for mark in marks]
            left_out += len(value["annotations"]) - len(marks)
            captions = annotations.listed(value, "captions")[:_CAPTIONS]
            shown = [tag("p", fields.show(each)) for each in captions]
            self._caption, rest = shown[:1], shown[1:]
            about = counted(len(value["annotations"]), "object")
            about += f", {counted(len(rest), 'more caption')}" * bool(rest)
            self._more += [_collapsible(about, rest, tag("code", fields.source(value, _SOURCE)))]
        else:
            return False
        if left_out:
            self._notes += [note(f"{left_out:,} not drawn: malformed, or too many")]
        return True

    def figure(self, ratio: float) -> Html:
        """Render the sample as a tile, whose image has a frame of this aspect ratio."""
        key, rest = clip(self.key, 200), dict(self.values)
        label, text = rest.pop(("cls", None), None), rest.pop(("txt", None), None)
        played = [rest.pop(n) for n in list(rest) if n[1] is None and recordings.is_recording(n[0])]
        frame, size = tag("div", self._failure, class_="frame empty"), None
        if self.picture:
            frame = self.picture.framed(key, ratio)
            size = tag("span", "{}\u00d7{}".format(*self.picture.size), class_="note")
        pairs = [(field if member is None else member, v) for (field, member), v in rest.items()]
        listing = definitions(pairs)
        return tag(
            "figure",
            frame,
            tag(
                "figcaption",
                tag("div", label, size, class_="line") if label else None,
                tag("div", tag("b", key, class_="key"), None if label else size, class_="line"),
                tag("div", text) if text else None,
                played,
                self._caption,
                _collapsible(counted(len(pairs), "value"), listing) if len(pairs) > 4 else listing,
                self._more,
                self._notes,
            ),
            class_="sample",
        )

    def row(self, columns: list[tuple[str, str | None]]) -> Html:
        """Render the sample as a row of a table."""
        key = tag("th", tag("b", clip(self.key, 200), class_="key"), self._notes, scope="row")
        cells = (tag("td", tag("div", self.values.get(column))) for column in columns)
        return tag("tr", key, cells, class_="sample")


def _collapsible(summary: str, *content: Content) -> Html:
    return tag("details", tag("summary", summary), content)
