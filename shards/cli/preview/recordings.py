"""A sound as a player with its waveform, and a video as a strip of frames."""

import base64
import io

import numpy as np
from PIL import Image

from shards.checks import counted
from shards.cli.preview import fields
from shards.cli.preview.markup import Html, clip, note, tag
from shards.errors import OptionError
from shards.format import images, media, sounds, videos
from shards.format.recordings.excerpt import Excerpt, excerpt_of
from shards.format.sound_files import SoundFile

_PLAYED_SECONDS = 30
_PLAYED_RATE = 24_000
_STRIP_FRAMES, _FRAME_SIDE = 6, 160


def is_recording(field: str) -> bool:
    """Whether a field holds a sound or a video."""
    return media.of_field(field) in media.RECORDED


def render(field: str, data: bytes | Excerpt) -> Html:
    """Render a sound or a video field. Raises SampleError."""
    try:
        if media.AUDIO.holds(field):
            return _render_sound(excerpt_of(media.AUDIO, data))
        return _render_video(field, excerpt_of(media.VIDEO, data))
    except OptionError as error:  # The library is not installed.
        return note(f"Not shown. {error}")


def _render_sound(data: Excerpt) -> Html:
    """Re-encode the start as MP3, which every browser plays and which keeps the page small."""
    header = data.header()
    with data.sound() as file:
        player, values = _player(file)
    about = f"{_describe_length(data)}, {header.sample_rate:,} Hz, "
    about += counted(header.channels, "channel")
    if header.duration > _PLAYED_SECONDS:
        about += f"; the first {_PLAYED_SECONDS} s play"
    return tag("div", player, fields.trace(values), note(about))


def _player(file: SoundFile) -> tuple[Html, np.ndarray]:
    values = sounds.samples_of(
        file, _PLAYED_RATE, True, lambda length, rate: range(min(length, _PLAYED_SECONDS * rate))
    )
    values = np.nan_to_num(values[0]).clip(-1, 1)
    source = _data_url("audio/mpeg", sounds.encode("mp3", (values, _PLAYED_RATE)))
    return tag("audio", controls="", src=source), values


def _describe_length(data: Excerpt) -> str:
    where = f" from {data.start:,.2f} s of {clip(data.name or '')}" if data.span else ""
    return f"{data.header().duration:,.2f} s{where}"


def _render_video(field: str, data: Excerpt) -> Html:
    """Render a strip of frames. A segment also gets a player for its sound."""
    header, strip = data.header(), {}

    def spread(timeline: videos.Timeline) -> list[int]:
        numbers = np.linspace(0, len(timeline.times) - 1, _STRIP_FRAMES)
        return sorted(set(numbers.round().astype(int).tolist()))

    def take(place: int, frame: videos.Frame) -> None:
        image = images.upright(Image.fromarray(frame.pixels), frame.orientation)
        scale = min(_FRAME_SIDE / max(frame.shown), 1)
        height, width = (max(round(side * scale), 1) for side in frame.shown)
        image.resize((width, height), reducing_gap=2).save(file := io.BytesIO(), "JPEG", quality=80)
        source = _data_url("image/jpeg", file.getvalue())
        strip[place] = tag("img", src=source, alt=f"A frame of {clip(field)}")

    with data.video() as video:
        video.decode(spread, take)
        track = video.track(data.start, _PLAYED_SECONDS) if data.span else None
    player = _player(track)[0] if track and track.length else None
    about = f"{_describe_length(data)}, {counted(header.frames, 'frame')} at {header.fps:.4g} fps, "
    about += f"{header.width}\u00d7{header.height}"
    return tag("div", tag("div", strip.values(), class_="strip"), player, note(about))


def _data_url(kind: str, data: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"
