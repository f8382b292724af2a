"""The decoders of sound and video: `Audio` and `Clip`."""

import math
import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from shards.checks import choice, from_extra, positive, whole
from shards.errors import OptionError, SampleError
from shards.format import limits, media, sounds, videos
from shards.format.blocks import Sample
from shards.format.geometry.window import Window
from shards.format.recordings.excerpt import Excerpt, OpenVideo, excerpt_of

from ..sound_batches import Length
from . import pixels
from .crops import Crop, RandomResizedCrop
from .file_decoder import FileDecoder
from .image_stack import Placing, new_image

_HIGHEST_RATE = 768_000
_SPARE_SECONDS = 0.01  # Of a track, so that no rounding of rates leaves a clip's sound short.
_USUAL_STRIDE = 4
_USUAL_CROP = RandomResizedCrop(224)


@dataclass(frozen=True)
class Audio(FileDecoder):
    """Decodes sounds to float32 tensors, for `Stream.decode`. It needs `shardstream[audio]`.

    A batch is padded with zeros to [batch, time], and `audio_lengths` has the samples that are
    real. Another field, such as `noise.wav`, gets `noise.wav_lengths`.

    Args:
        sample_rate: The rate to resample to, in Hz. None keeps each file's own.
        mono: Whether to take the mean of the channels. If not, a sound is [channels, time].
        seconds: Decode only a random stretch of this length. A shorter sound is padded to it.
            Beside a `Clip`, the stretch starts where the sample's clip does.

    Example:
        >>> buckets = shards.Buckets(by="duration", budget=60)
        >>> stream = shards.Stream("data/speech", buckets=buckets, fields=("audio", "txt"))
        >>> stream = stream.decode(shards.Audio(sample_rate=16000))
    """

    sample_rate: int | None = 16000
    mono: bool = True
    seconds: float | None = None
    medium = media.AUDIO

    def __post_init__(self) -> None:
        if self.sample_rate is not None:
            object.__setattr__(self, "sample_rate", whole("sample_rate", self.sample_rate))
        if (rate := self.sample_rate or 1) > _HIGHEST_RATE:
            raise OptionError(f"sample_rate must be at most {_HIGHEST_RATE:,}, got {rate:,}.")
        choice("mono", self.mono, (True, False))
        if self.seconds is not None:
            longest = limits.SOUND_VALUES / rate
            if positive("seconds", self.seconds) > longest:
                raise OptionError(f"seconds must be at most {longest:,.0f}, got {self.seconds}.")
        # Here, so that a missing library shows before any worker starts.
        from_extra("soundfile", "audio")
        from_extra("soxr", "audio")

    @property
    def draws(self) -> bool:
        return self.seconds is not None

    def apply(
        self, data: bytes | Excerpt, notes: Sample, seed: int, placing: Placing = new_image
    ) -> torch.Tensor:
        size, seconds = 0, self.seconds or notes.get(self.SECONDS, 0)
        origin = data.start if isinstance(data, Excerpt) else 0

        def stretch(length: int, rate: int) -> range:
            nonlocal size
            size = max(round(seconds * rate), 1)
            if self.START not in notes:
                start = random.Random(seed).randint(0, length - size) if size < length else 0
            elif (start := round(max(notes[self.START] - origin, 0) * rate)) >= length:
                raise SampleError(
                    f"Audio starts where Clip does, at {start / rate:.2f} s, but the sound has "
                    f"only {length / rate:.2f} s. If the two do not belong together, give each a "
                    "decode of its own, with only="
                )
            return range(start, min(start + size, length))

        options = self.sample_rate, self.mono, stretch if seconds else None
        if isinstance(data, Excerpt):
            with data.sound() as file:
                values = sounds.samples_of(file, *options)
        else:
            values = sounds.decode(data, *options)
        return self._padded(values, size, notes)

    def _of_track(self, video: OpenVideo, start: float, seconds: float, notes: Sample) -> Any:
        """Some seconds of a video's own sound."""
        if (track := video.track(start, seconds + _SPARE_SECONDS)) is None:
            raise SampleError(
                "it has no sound track for Clip(audio=...). If a sound lies beside it, add 'audio' "
                "to the stream's fields"
            )
        size = max(round(seconds * (self.sample_rate or track.sample_rate)), 1)
        values = np.zeros((1 if self.mono else track.channels, 0), np.float32)
        if track.length:
            values = sounds.samples_of(
                track, self.sample_rate, self.mono, lambda length, _: range(min(length, size))
            )
        return self._padded(values, size, notes)

    def _padded(self, values: np.ndarray, size: int, notes: Sample) -> torch.Tensor:
        channels, length = values.shape
        if length < size:
            if channels * size > limits.SOUND_VALUES:
                raise SampleError(f"padded, it is over the limit of {limits.SOUND_VALUES:,} values")
            values = np.pad(values, ((0, 0), (0, size - length)))
        notes[self.LENGTH] = Length(length, max(length, size))
        return torch.from_numpy(values[0] if self.mono else values)


@dataclass(frozen=True)
class Clip(FileDecoder):
    """Decodes a clip of each video, for `Stream.decode`. It needs `shardstream[video]`.

    A batch is uint8 [batch, frames, 3, height, width], upright, in RGB and with square pixels. The
    frames are exactly those of a full decode. A video that is too short gives a clip from its first
    frame on, whose remaining places repeat its last frame.

    Args:
        frames: How many frames a clip has.
        stride: The step from one of them to the next, by default 4. 1 takes consecutive frames.
        crop: Any crop for images. It chooses one box for the whole clip. None keeps the full size.
        random: Whether the clip starts at a random frame. If not, it is the video's middle.
        fps: In the place of `stride`, how many frames to take in a second: those that a player
            shows at these times. It adds `video_times`, each frame's second in its recording.
        audio: An Audio, for the sound of the same moment: from a sound beside the video, or else
            from its own track, as "audio". It adds `video_times` too.

    Example:
        >>> stream = shards.Stream("data/actions", batch_size=4, fields=("video", "cls"))
        >>> stream = stream.decode(shards.Clip(frames=8, stride=2, crop=shards.CenterCrop(112)))
    """

    frames: int = 16
    stride: int | None = None
    crop: Crop | None = _USUAL_CROP
    random: bool = True
    fps: float | None = None
    audio: Audio | None = None
    medium = media.VIDEO

    def __post_init__(self) -> None:
        if whole("frames", self.frames) > limits.VIDEO_FRAMES:
            raise OptionError(f"frames must be at most {limits.VIDEO_FRAMES:,}, got {self.frames}.")
        if self.fps is None:
            stride = _USUAL_STRIDE if self.stride is None else self.stride
            object.__setattr__(self, "stride", whole("stride", stride))
        elif positive("fps", self.fps) and self.stride is not None:
            raise OptionError("stride and fps both say how far apart the frames are. Give one.")
        if not isinstance(self.audio, Audio | None):
            raise OptionError(f"audio must be one such as shards.Audio(16000); got {self.audio!r}.")
        choice("random", self.random, (True, False))
        if not isinstance(self.crop, Crop | None):
            raise OptionError(
                f"crop must be one such as shards.CenterCrop(224), or None; got {self.crop!r}."
            )
        from_extra("av", "video")

    @property
    def draws(self) -> bool:
        return self.random or (self.crop is not None and self.crop.draws)

    def apply(
        self, data: bytes | Excerpt, notes: Sample, seed: int, placing: Placing = new_image
    ) -> torch.Tensor:
        clip, times, seconds = np.empty(0, np.uint8), np.empty(0), 0.0
        resized_first = self.crop is not None and self.crop.resizes_first

        def choose(timeline: videos.Timeline) -> list[int]:
            nonlocal times, seconds
            numbers, seconds = self._numbers(seed, timeline)
            times = timeline.times[numbers]
            return numbers

        def take(place: int, frame: videos.Frame) -> None:
            nonlocal clip
            if not place:
                notes[self.WINDOW] = self._window(notes, seed, *frame.shown)
                clip = placing((self.frames, 3, *notes[self.WINDOW].size))
            pixels.crop_frame(frame, notes[self.WINDOW].box, clip[place], resized_first)

        with excerpt_of(self.medium, data).video() as video:
            video.decode(choose, take)
            notes.setdefault(self.START, start := float(times[0]))
            if self.audio is not None:
                notes.setdefault(self.SECONDS, seconds := self.audio.seconds or seconds)
                if self.HAS_SOUND not in notes:
                    notes[self.TRACK] = self.audio._of_track(video, start, seconds, notes)
        if self.fps or self.audio:
            notes[self.TIMES] = torch.from_numpy(times)
        return torch.from_numpy(clip)

    def _numbers(self, seed: int, timeline: videos.Timeline) -> tuple[list[int], float]:
        """The clip's frames, and the seconds for which it lasts, or would if the video went on."""
        times, end, _ = timeline
        # The crop draws from `seed` itself, and where a clip starts must not decide its box.
        chance, count = random.Random(f"start {seed}"), len(times)
        if self.fps is not None:
            seconds = self.frames / self.fps
            latest = int(timeline.shown_at(end - seconds))
            # By time, so that a part with many frames in a second is no likelier than another.
            stop = times[latest + 1] if latest + 1 < count else end
            moment = (
                chance.uniform(times[0], stop) if self.random else (times[0] + end - seconds) / 2
            )
            start = times[min(timeline.shown_at(moment), latest)]
            return timeline.shown_at(start + np.arange(self.frames) / self.fps).tolist(), seconds
        stride = self.stride or _USUAL_STRIDE
        spare = max(count - 1 - (self.frames - 1) * stride, 0)
        start = chance.randint(0, spare) if self.random else spare // 2
        numbers = [min(start + place * stride, count - 1) for place in range(self.frames)]
        stop = min(start + self.frames * stride, count)
        step = ((times[stop] if stop < count else end) - times[start]) / (stop - start)
        return numbers, float(step * self.frames * stride)

    def _window(self, notes: Sample, seed: int, height: int, width: int) -> Window:
        window = Window.resizing((height, width), (height, width))
        if self.crop is not None:
            window = self.crop.window(notes, seed, height, width)
        if (needed := self.frames * 3 * math.prod(window.size)) > limits.CLIP_BYTES:
            raise SampleError(
                f"its clip of {needed:,} bytes is over the limit of {limits.CLIP_BYTES >> 30} GiB; "
                "take fewer frames or a smaller crop"
            )
        return window
