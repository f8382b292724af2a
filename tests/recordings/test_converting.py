"""Lists of segments convert with no flag. Lhotse is the oracle for its own and for Kaldi's."""

import json

import lhotse
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

import shards
from shards import errors
from shards.cli.preview import page
from shards.cli.preview.gathering import Selection
from shards.format import videos
from shards.reader.tools.export import export
from tests.support.recordings import film, noise

(A, A_WAV), (B, B_WAV) = noise(8), noise(5, seed=1)
SOUNDS = {"a.wav": A_WAV, "b.wav": B_WAV}
PARTS = [A[0, 32000:48000], B[0, 8000:24000], A[0, 96000:]]  # 2 to 3 s, 0.5 to 1.5 s, 6 to 8 s.


def converted(tmp_path, files, src="", **options):
    for name, data in files.items():
        (path := tmp_path / "src" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data.encode() if isinstance(data, str) else data)
    options = {"workers": 1, "mode": "overwrite"} | options
    done = shards.convert(tmp_path / "src" / src, tmp_path / "out", **options)
    return {url.rpartition("/")[2]: shards.Dataset(url) for url in done.datasets}


def heard(dataset, mono=True):
    """Each sample's text and sound, by its key."""
    samples = dataset.decode(shards.Audio(None, mono))
    return {each["__key__"]: (each.get("txt"), each["audio"].numpy()) for each in samples}


def stored_bytes(dataset):
    shards_ = dataset._view.stores[0].manifest.shards
    return sum(shard.recordings.size for shard in shards_ if shard.recordings)


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def nemo(path, text, **times):
    return {"audio_filepath": path, **times, "text": text}


TABLES = {
    "parts.csv": "audio,start,end,text\na.wav,2,3,x\nb.wav,0.5,1.5,y\na.wav,6,8.04,z\n",
    "clock.tsv": "path\tStart Time\tEnd Time\ttext\na.wav\t0:02\t0:03\tx\n"
    "b.wav\t00:00:00,500\t00:00:01.5\ty\na.wav\t00:00:06\t00:00:08\tz\n",
    "ms.csv": "path,start_ms,end_ms,text\na.wav,2000,3000,x\nb.wav,500,1500,y\na.wav,6000,8000,z\n",
    "metadata.csv": "file_name,offset,duration,text\na.wav,2,1,x\nb.wav,0.5,1,y\na.wav,6,2,z\n",
    "manifest.json": lines(
        nemo("a.wav", "x", offset="2.0", duration="1.0"),
        nemo("b.wav", "y", offset=0.5, duration=1),
        nemo("./a.wav", "z", offset=6),
    ),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_with_times_gives_those_parts_and_stores_each_file_once(tmp_path, name):
    (data,) = converted(tmp_path, SOUNDS | {name: TABLES[name]}, shard_size=1).values()
    found = heard(data)
    assert [found[key][0] for key in sorted(found)] == ["x", "y", "z"]
    assert all(
        np.array_equal(found[k][1], part) for k, part in zip(sorted(found), PARTS, strict=True)
    )
    assert stored_bytes(data) == len(A_WAV) + len(B_WAV)
    assert data.index(["recording", "start", "end", "duration"]).to_pydict() == {
        "recording": ["a", "a", "b"],
        "start": [2, 6, 0.5],
        "end": [3, 8, 1.5],
        "duration": [1, 2, 1],
    }


def test_rows_that_mean_a_whole_file_get_it_as_it_is(tmp_path):
    table = lines(nemo("a.wav", "x", duration=8.2), nemo("b.wav", "y", duration=1))
    (data,) = converted(tmp_path, SOUNDS | {"m.jsonl": table}, "m.jsonl").values()
    assert data[0]["wav"] == A_WAV and np.array_equal(heard(data)["000000001"][1], B[0, :16000])
    table = "audio,start,end\na.wav,100,108\nb.wav,,\n"  # The first was cut from a longer one.
    (data,) = converted(tmp_path, {"t.csv": table}, "t.csv").values()
    assert [sample["wav"] for sample in data] == [A_WAV, B_WAV]
    (data,) = converted(tmp_path, {"t.csv": TABLES["parts.csv"]}, "t.csv", segments=False).values()
    assert [sample["wav"] for sample in data] == [A_WAV, B_WAV, A_WAV]
    held = pa.table({"audio": [{"bytes": A_WAV, "path": "a.wav"}], "start": [2], "end": [3]})
    pq.write_table(held, tmp_path / "src/t.parquet")
    (data,) = converted(tmp_path, {}, "t.parquet").values()
    assert np.array_equal(heard(data)["000000000"][1], PARTS[0])


@pytest.mark.parametrize(
    ("files", "fault"),
    [
        (
            {"t.csv": "audio,start,end\na.wav,0,1\na.wav,3,2\n"},
            "t.csv, line 3: its end, 2 s, is not",
        ),
        ({"t.csv": "audio,start,end\na.wav,7,9\n"}, "line 2: 7 s to 9 s lies outside.*lasts 8 s"),
        ({"t.csv": "audio,start,end\na.wav,soon,9\n"}, "line 2: its start is 'soon'"),
        ({"t.csv": "audio,start,end\na.wav,1,\n"}, "line 2: it has only one of start and end"),
        ({"wav.scp": "a a.wav\n", "segments": "\nu a 7 9\n"}, "segments, line 2: 7 s to 9 s lies"),
        ({"wav.scp": "a a.wav\n", "segments": "u b 1 2\n"}, "wav.scp has no recording 'b'"),
        ({"wav.scp": "a a.wav\n", "segments": "u a 1\n"}, "line 1: 'a 1' is not a recording"),
        ({"wav.scp": "a a.wav\n", "segments": "u a 1 2 1\n"}, "has no channel 1"),
        ({"wav.scp": "a a.wav\n", "text": "a x\nb y\n"}, "text, line 2: wav.scp has no line"),
        (
            {"wav.scp": "a touch RAN; cat a.wav |\n"},
            "wav.scp, line 1: .* a command, which is never",
        ),
        ({"a.srt": "1\n00:00:03,000 --> 00:00:02,000\nx\n"}, "a.srt, line 2: its end, 2 s"),
        ({"a.srt": "1\n00:00:01,000 -> 00:00:02,000\nx\n"}, "a.srt, line 2: .* is not like"),
    ],
)
def test_a_wrong_row_is_an_error_that_names_it(tmp_path, monkeypatch, files, fault):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(errors.SourceError, match=fault):
        converted(tmp_path, files | {"a.wav": A_WAV})
    assert not list(tmp_path.rglob("RAN"))


def same_as_lhotse(dataset, cuts):
    ours = heard(dataset, mono=False)
    assert ours.keys() == cuts.keys()
    for key, cut in cuts.items():
        assert ours[key][0] == " ".join(each.text for each in cut.supervisions)
        assert np.array_equal(ours[key][1], cut.load_audio())


def of_supervisions(recordings, supervisions):
    cuts = lhotse.CutSet.from_manifests(recordings, supervisions)
    trimmed = cuts.trim_to_supervisions(keep_overlapping=False, keep_all_channels=False)
    return {cut.supervisions[0].id: cut for cut in trimmed}


def test_kaldis_folders_give_what_lhotse_reads_of_them(tmp_path, monkeypatch):
    files = {
        "audio/a.wav": noise(8, 22050)[1],
        "audio/b.wav": noise(2, 22050, seed=1)[1],
        "data/train/wav.scp": "a audio/a.wav\n",
        "data/train/reco2dur": "a 8\n",
        "data/train/segments": "s-1 a 0.33 1.27\ns-2 a 1.01 2.999\nt-1 a 7 -1\n",
        "data/train/text": "s-1 one  two\ns-2 007\nt-1\n",
        "data/train/utt2spk": "s-1 s\ns-2 s\nt-1 t\n",
        "data/train/spk2gender": "s f\nt m\n",
        "data/test_other/wav.scp": f"b {tmp_path}/src/audio/b.wav\n",
        "data/test_other/reco2dur": "b 2\n",
        "data/test_other/text": "b whole\n",
        "data/test_other/utt2spk": "b b\n",
    }
    found = converted(tmp_path, files)
    assert (
        found.keys() == {"train", "test_other"}
        and found["test_other"]["b"]["wav"] == files["audio/b.wav"]
    )
    assert found["train"].index(["speaker", "gender"]).to_pylist()[2] == {
        "speaker": "t",
        "gender": "m",
    }
    (alone,) = converted(tmp_path / "alone", files, "data/train").values()
    assert alone.content_id == found["train"].content_id
    monkeypatch.chdir(tmp_path / "src")
    for name, data in found.items():
        recordings, supervisions, _ = lhotse.load_kaldi_data_dir(f"data/{name}", 22050)
        same_as_lhotse(data, of_supervisions(recordings, supervisions))


def test_lhotses_manifests_give_what_it_reads_of_them(tmp_path):
    (src := tmp_path / "src").mkdir()
    soundfile.write(src / "call.flac", noise(6, channels=2)[0].T, 16000)
    (src / "a.wav").write_bytes(A_WAV)
    recordings = lhotse.RecordingSet.from_recordings(map(lhotse.Recording.from_file, src.iterdir()))
    said = [("call", 0.5, 1.25, 1), ("a", 1.00003, 2.5, 0), ("call", 1, 3, 0), ("a", 4, 4, 0)]
    supervisions = lhotse.SupervisionSet.from_segments(
        lhotse.SupervisionSegment(f"u{n}", *each, text=f"text {n}", speaker="s")
        for n, each in enumerate(said)
    )
    for split in ("train", "dev"):
        recordings.to_file(src / f"set_recordings_{split}.jsonl.gz")
        supervisions.to_file(src / f"set_supervisions_{split}.jsonl.gz")
    found = converted(tmp_path, {})
    assert found.keys() == {"train", "dev"}
    same_as_lhotse(found["dev"], of_supervisions(recordings, supervisions))
    cuts = lhotse.CutSet.from_manifests(recordings, supervisions).cut_into_windows(5).to_eager()
    cuts = cuts.filter(lambda cut: cut.supervisions).to_eager()
    cuts.to_file(tmp_path / "cuts.json")
    shards.convert(tmp_path / "cuts.json", tmp_path / "cuts", workers=1)
    same_as_lhotse(shards.Dataset(tmp_path / "cuts"), {cut.id: cut for cut in cuts})
    for changed, fault in [
        (cuts.perturb_speed(1.1), "has transforms"),
        (cuts.pad(9), "a MixedCut"),
    ]:
        changed.to_file(tmp_path / "other.jsonl")
        with pytest.raises(errors.SourceError, match=f"other.jsonl, line 1: .*{fault}"):
            shards.convert(tmp_path / "other.jsonl", tmp_path / "refused", workers=1)


SRT = (
    "1\r\n00:00:02,000 --> 00:00:03,000\r\n<i>One</i>\r\ntwo\r\n\r\n1999\r\n"
    "2\r\n00:00:06,000 --> 00:00:08,000\r\n3 < 4 &amp;\r\n"
)
VTT = (
    "\ufeffWEBVTT - Title\n\nNOTE at 0:01\nnothing\n\nfirst\n00:00.500 --> 00:01.500 align:start\n"
    "<v Ann>R&amp;D <00:01.000><c>says</c>\n\nNOTE more\n\nsecond\n00:02.000 --> 00:03.000\n42\n\n"
    "00:03.000 --> 00:04.000\nlast\n"
)


def test_each_cue_of_subtitles_is_a_sample(tmp_path):
    (data,) = converted(tmp_path, SOUNDS | {"a.srt": SRT, "b.en.vtt": VTT}).values()
    found = heard(data)
    assert {key: text for key, (text, _) in found.items()} == {
        "a/00001": "One two 1999",
        "a/00002": "3 < 4 &amp;",
        "b/en/00001": "R&D says",
        "b/en/00002": "42",
        "b/en/00003": "last",
    }
    for key, part in zip(("a/00001", "b/en/00001", "a/00002"), PARTS, strict=True):
        assert np.array_equal(found[key][1], part)
    assert data.index(["language", "speaker"]).to_pylist()[2] == {
        "language": "en",
        "speaker": "Ann",
    }
    export(tmp_path / "out", tmp_path / "files")
    assert np.array_equal(soundfile.read(tmp_path / "files/a/00001.wav")[0], PARTS[0])
    (whole,) = converted(tmp_path, {}, segments=False).values()
    assert len(whole) == 2


def test_a_videos_segment_is_previewed_and_exported(tmp_path):
    (data,) = converted(
        tmp_path, {"f.mkv": film("mkv", "-q:v", 9, "-c:v", "mpeg4"), "f.srt": SRT}
    ).values()
    html, cards = page.render(Selection(data, 2, 0), None)
    assert html.count(b"<audio") == 2 and b"2.00 s from 6.00 s of f, 50 frames" in html
    assert not any(card.problems for card in cards)
    export(tmp_path / "out", tmp_path / "files")
    assert videos.read_header((tmp_path / "files/f/00002.mp4").read_bytes()).frames == 50


def test_a_shuffle_and_parts_keep_a_recording_with_its_segments(tmp_path):
    files = SOUNDS | {"t.csv": TABLES["parts.csv"]}
    (plain,) = converted(tmp_path, files).values()
    expected = {key: each[1].tobytes() for key, each in heard(plain).items()}
    shards.convert(plain.take([0, 2, 1]), tmp_path / "view", workers=1, shard_size=1)
    shards.convert(tmp_path / "out", tmp_path / "repacked", workers=1, shard_size=1, shuffle=True)
    shards.convert(tmp_path / "src", tmp_path / "shuffled", workers=1, shard_size=1, shuffle=True)
    for part in range(2):
        shards.convert(
            tmp_path / "src", tmp_path / "parts", workers=1, part=(part, 2), shuffle=True
        )
    shards.commit(tmp_path / "parts")
    for name in ("view", "repacked", "shuffled", "parts"):
        data = shards.Dataset(tmp_path / name)
        assert {key: each[1].tobytes() for key, each in heard(data).items()} == expected
        assert stored_bytes(data) == stored_bytes(plain) and not list((tmp_path / name).glob(".*"))
