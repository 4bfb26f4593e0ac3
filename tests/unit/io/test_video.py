"""Video files, and the commands that take them."""

import json
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from PIL import Image
from support.processors import tiny_processor
from support.tiny import save_checkpoint, tiny_model
from support.videos import write_video
from transformers.video_utils import VideoMetadata

from vlmprune import VLMPruneError, VLMPruneWarning
from vlmprune.apps.cli import main
from vlmprune.io.chat import Turn, placed
from vlmprune.io.loading import Checkpoint
from vlmprune.io.video import Video, is_video, open_video
from vlmprune.measure.responder import ModelResponder


def numbers(video):
    """Each frame shows its number, as ten black or white stripes."""
    bits = [np.asarray(frame.convert("L"))[8, 4::8] > 128 for frame in video.frames]
    return [sum(int(bit) << i for i, bit in enumerate(row)) for row in bits]


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.mp4", "libx264"),
        ("é b.MOV", "mpeg4"),
        ("a.mkv", "libx264"),
        ("a.webm", "libvpx"),
        ("a.avi", "mpeg4"),
    ],
)
@pytest.mark.parametrize(
    ("length", "wanted", "expected"), [(40, 4, [5, 15, 25, 35]), (3, 8, [0, 1, 2]), (900, 2, [225, 675])]
)
def test_frames_are_evenly_spaced(tmp_path, name, codec, length, wanted, expected):
    video = open_video(write_video(tmp_path / name, length, codec), wanted)
    assert numbers(video) == list(video.indices) == expected
    assert video.total_frames == length


CODECS = {
    "mp4": "libx264",
    "mkv": "libx264",
    "webm": "libvpx",
    "avi": "mpeg4",
    "wmv": "wmv2",
    "ogv": "libvpx",
}


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "webm", "avi"])
@pytest.mark.parametrize("rate", [Fraction(30000, 1001), Fraction(1, 2)], ids=str)
def test_a_constant_rate_keeps_the_metadata_that_stored_answers_are_keyed_by(tmp_path, suffix, rate):
    video = open_video(write_video(tmp_path / f"a.{suffix}", 30, CODECS[suffix], rate), 4)
    assert video.metadata() == {
        "total_num_frames": 30,
        "fps": float(rate),
        "duration": 30 / float(rate),
        "frames_indices": [3, 11, 18, 26],
    }


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "webm", "avi"])
def test_a_varying_rate_gives_equal_parts_of_time_and_true_times(tmp_path, suffix):
    ticks = [*range(20), 100, 200, 799]  # It is busy for a moment and then still, for 32 seconds in all.
    video = open_video(write_video(tmp_path / f"a.{suffix}", 23, CODECS[suffix], ticks=ticks), 8)
    assert numbers(video) == list(video.indices) == [19, 20, *[21] * 6]
    metadata = VideoMetadata(**video.metadata())
    assert metadata.timestamps == pytest.approx(range(2, 32, 4))
    assert (metadata.duration, metadata.sampled_fps) == pytest.approx((32, 0.25))
    assert VideoMetadata(**video.thinned(0.25).lengthened(3).metadata()).timestamps == [10, 26, 26]


def test_all_of_a_short_video_with_a_varying_rate_comes_at_its_own_times(tmp_path):
    video = open_video(write_video(tmp_path / "a.mkv", 3, ticks=[50, 75, 1550]))
    assert numbers(video) == [0, 1, 2]
    assert VideoMetadata(**video.metadata()).timestamps == [0, 1, 60]


@pytest.mark.parametrize("suffix", CODECS)
def test_a_truncated_file_warns(tmp_path, suffix):
    options = {"movflags": "faststart"} if suffix == "mp4" else None
    path = write_video(tmp_path / f"a.{suffix}", 150, CODECS[suffix], options=options)
    assert open_video(path, 1).total_frames == 150
    with av.open(path) as container:
        end = [packet.pos for packet in container.demux() if packet.size][100]
    path.write_bytes(path.read_bytes()[:end])
    with pytest.warns(VLMPruneWarning, match=f"a.{suffix} seems truncated"):
        assert open_video(path, 1).total_frames <= 100


@pytest.mark.parametrize("suffix", ["mov", "mkv", "avi"])
def test_sound_that_outlasts_the_frames_is_no_truncation(tmp_path, suffix):
    assert numbers(open_video(write_video(tmp_path / f"a.{suffix}", 10, "mpeg4", sound_seconds=3), 2)) == [
        2,
        7,
    ]


@pytest.mark.parametrize(
    ("name", "codec", "kind"),
    [
        ("a.mpg", "mpeg2video", "MPEG program stream"),
        ("a.flv", "flv", "Flash video"),
        ("a.TS", "libx264", "MPEG transport stream"),
        ("a.m2ts", "libx264", "MPEG transport stream"),
        ("a.mxf", "mpeg2video", "MXF video"),
        ("a.h264", "libx264", "H.264 stream"),
    ],
)
def test_a_format_that_is_not_read_is_named(tmp_path, name, codec, kind):
    assert is_video(name)
    with pytest.raises(VLMPruneError, match=f"{name} is an? .*{kind}.*convert it"):
        open_video(write_video(tmp_path / name, 5, codec))


def test_another_format_under_our_suffix_is_named(tmp_path):
    with pytest.raises(VLMPruneError, match=r"a\.mp4 .*Flash"):
        open_video(write_video(tmp_path / "a.flv", 5, "flv").rename(tmp_path / "a.mp4"))


def test_a_phones_upright_video_is_upright(tmp_path):
    path = write_video(tmp_path / "a.mp4", 2)
    content = path.read_bytes()
    matrix = content.index(b"tkhd") + 44
    clockwise = np.array([0, 1 << 16, 0, -1 << 16, 0, 0, 0, 0, 1 << 30], ">i4").tobytes()
    path.write_bytes(content[:matrix] + clockwise + content[matrix + 36 :])
    frame = np.asarray(open_video(path).frames[1].convert("L"))
    assert frame.shape == (80, 48)
    assert frame[4, 24] > 200 > 50 > frame[76, 24]  # the left stripe is now on top


def test_bad_files_are_named(tmp_path):
    whole = write_video(tmp_path / "whole.mp4", 40).read_bytes()
    (tmp_path / "cut.mp4").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "empty.mp4").touch()
    write_video(tmp_path / "old.mpg", 40, "mpeg2video")
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile whole.mp4\n")
    with av.open(tmp_path / "sound.mkv", "w") as container:
        stream = container.add_stream("pcm_s16le", rate=8000, layout="mono")
        sound = av.AudioFrame.from_ndarray(np.zeros((1, 800), np.int16), layout="mono")
        sound.sample_rate = 8000
        container.mux(stream.encode(sound))
    for name in ("cut.mp4", "empty.mp4", "list.mp4", "sound.mkv", "gone.mp4", "old.mpg"):
        with pytest.raises(VLMPruneError, match=name):
            open_video(tmp_path / name)
    with pytest.raises(VLMPruneError, match="1024 at most"):
        open_video(tmp_path / "whole.mp4", 5000)


@pytest.mark.parametrize(
    ("variant", "spans"),
    [
        ("llava", 3),
        ("smolvlm", 3),
        ("onevision", 3),
        ("next-video", 3),
        ("video-llava", 3),
        ("qwen2.5-vl", 2),
        ("qwen3-vl", 2),
        ("internvl", 3),
        ("gemma3", 3),
    ],
)
def test_run_takes_a_video(variant, spans, tmp_path, capsys):
    flags = ["--model", save_checkpoint(tmp_path / "model", variant), "--max-new-tokens", "2", "--json"]
    flags += ["--method", "evs", "--frames", "3", "--overlay", str(tmp_path / "kept.png")]
    assert main(["run", str(write_video(tmp_path / "a.mp4", 12)), *flags]) == 0
    report = json.loads(capsys.readouterr().out)["report"]
    assert len(report["rows"][0]["images"]) == spans
    assert report["image_tokens_out"] == round(report["image_tokens_in"] / 2)
    assert Image.open(tmp_path / "kept.png").width == 88 * spans - 8


def test_frames_without_a_video_is_refused(capsys):
    assert main(["run", "--frames", "4"]) == 2
    assert "none was given" in capsys.readouterr().err


def clip(frames, size=(64, 64)):
    return Video((Image.new("RGB", size, "red"),) * frames, tuple(range(frames)), frames, 0.21)


@pytest.mark.parametrize("variant", ["onevision", "next-video", "internvl"])
def test_a_shorter_video_in_the_same_prompt_repeats_its_last_frame(variant, tmp_path):
    checkpoint = Checkpoint.open(save_checkpoint(tmp_path, variant))
    short, equal = (checkpoint.inputs([clip(3), clip(n)], "w1")["input_ids"] for n in (2, 3))
    assert torch.equal(short, equal)


@pytest.mark.parametrize("variant", ["qwen2.5-vl", "qwen3-vl"])
def test_longest_edge_shrinks_qwens_frames(variant, tmp_path):
    folder = save_checkpoint(tmp_path, variant)
    inputs = placed(Checkpoint.open(folder, 16).inputs([clip(2)], "w1"), torch.device("cpu"), torch.bfloat16)
    assert inputs["video_grid_thw"].tolist() == [[1, 4, 4]]
    assert [name for name, x in inputs.items() if x.dtype == torch.bfloat16] == ["pixel_values_videos"]


@pytest.mark.parametrize("variant", ["onevision", "qwen3-vl"])
def test_a_batch_in_which_only_one_row_has_a_video(variant):
    responder = ModelResponder(tiny_model(variant), tiny_processor(variant))
    chats, settings = [(Turn("user", ("w1",)),), (Turn("user", (clip(2), "w2")),)], {"max_new_tokens": 3}
    assert responder.generate(chats, settings) == [responder.generate([chat], settings)[0] for chat in chats]
