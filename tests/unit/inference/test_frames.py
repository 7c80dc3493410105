"""Images and videos as users have them reach the model as a viewer shows them."""

import os
import struct
import zlib
from pathlib import Path

import av
import numpy as np
import pytest
import timm
import torch
from PIL import Image

from tests.helpers.commands import read_prediction_rows
from tests.helpers.images import make_image, make_noise, write_image

GRAY = (
    np.repeat(np.uint8([40, 120, 210, 90]), 8)[None].repeat(32, 0) // np.repeat(np.uint8([1, 2]), 16)[:, None]
)
COLOR = np.stack([GRAY, GRAY.T, 255 - GRAY], 2)


def write_16bit_png(path, values):
    """Pillow cannot write 16-bit color images."""

    def encode_chunk(kind, content):
        return (
            struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))
        )

    header = struct.pack(">IIBBBBB", 32, 32, 16, {2: 4, 3: 2, 4: 6}[values.shape[2]], 0, 0, 0)
    lines = zlib.compress(b"".join(b"\0" + line.astype(">u2").tobytes() for line in values))
    path.write_bytes(
        b"\x89PNG\r\n\x1a\n"
        + encode_chunk(b"IHDR", header)
        + encode_chunk(b"IDAT", lines)
        + encode_chunk(b"IEND", b"")
    )


def write_input(values, name, **options):
    Path("in").mkdir(exist_ok=True)
    if values.ndim == 3 and values.dtype == np.uint16:
        return write_16bit_png(Path("in", name), values)
    Image.fromarray(values).save(Path("in", name), **options)


def assert_pixels_close(image, expected, tolerance=0):
    assert np.abs(image.astype(int) - np.atleast_3d(expected)).mean() <= tolerance


@pytest.mark.parametrize(
    ("values", "name", "expected"),
    [
        (np.dstack([0 * COLOR, 255 - GRAY]), "ink.png", GRAY),
        (np.dstack([0 * GRAY, 255 - GRAY]), "ink.tif", GRAY),
        (np.dstack([0 * COLOR, 255 - GRAY]) * np.uint16(257), "ink.png", GRAY),
        (np.dstack([COLOR, 0 * GRAY]), "unused_alpha.png", COLOR),
        (GRAY / np.float32(255), "float.tif", GRAY),
        (GRAY * np.uint16(256) + 9, "sixteen.png", GRAY),
        (COLOR * np.uint16(256) + 9, "sixteen.png", COLOR),
        (GRAY // 8 * np.uint16(257), "dark.tif", GRAY // 8),
        (COLOR, "photo.jp2", COLOR),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_frames_decode_alpha_and_high_bit_depth(values, name, expected, predict, seen):
    write_input(values, name)
    assert predict("in") == 0
    assert_pixels_close(seen[0], expected)


def test_frames_composite_a_transparent_palette_entry_on_white(predict, seen):
    write_input(GRAY, "ink.png", transparency=40)
    assert predict("in") == 0
    assert_pixels_close(seen[0], np.where(GRAY == 40, 255, GRAY))


@pytest.mark.parametrize(
    ("values", "name", "level", "options"),
    [
        (GRAY * np.uint16(16), "twelve.png", 4095, {}),
        (np.dstack([GRAY] * 3) * np.uint16(16), "twelve.png", 4095, {}),
        (np.dstack([GRAY * np.uint16(4), GRAY * np.uint16(0) + 65535]), "ten.png", 1023, {}),
        (GRAY.astype(np.int32), "int32.tif", 255, {}),
        (GRAY * np.uint16(128), "signed.tif", 32767, {"tiffinfo": {339: 2}}),
        (GRAY.astype(np.float32), "float.tif", 255, {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_frames_require_an_ambiguous_white_level(values, name, level, options, predict, seen, capsys):
    write_input(values, name, **options)
    assert predict("in") == 1 and "INPUT.WHITE_LEVEL" in capsys.readouterr().err and not seen
    assert predict("in", "INPUT.WHITE_LEVEL", level) == 0 and len(read_prediction_rows()) == 1
    assert_pixels_close(seen[0], GRAY)


def test_benchmark_applies_the_white_level(bench, seen, capsys):
    Path("deep/bird").mkdir(parents=True)
    Image.fromarray(GRAY * np.uint16(16)).save("deep/bird/0.png")
    keys = ("folder/source", "DATA_DIR", "deep", "CORRUPTION.TYPE", "none")
    assert bench(*keys) == 1 and "INPUT.WHITE_LEVEL" in capsys.readouterr().err
    assert bench(*keys, "INPUT.WHITE_LEVEL", 8191) == bench(*keys, "INPUT.WHITE_LEVEL", 4095) == 0
    assert_pixels_close(seen[0], GRAY // 2)
    assert_pixels_close(seen[1], GRAY)


def test_directory_frames_read_or_report_every_file(predict, monkeypatch, capsys):
    for name in ("a.jfif", "b", "c.avif", "locked/d.png"):
        Path("in", name).parent.mkdir(exist_ok=True)
        make_image(0).save(Path("in", name), "AVIF" if "avif" in name else "JPEG")
    Path("in/notes.txt").touch()

    def scandir(path, original=os.scandir):
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied")
        return original(path)

    monkeypatch.setattr(os, "scandir", scandir)
    assert predict("in") == 0 and [row["image"] for row in read_prediction_rows()] == [
        "a.jfif",
        "b",
        "c.avif",
    ]
    assert "2 not readable as images: notes.txt, locked/ (Permission denied)" in capsys.readouterr().err


def test_directory_frames_list_each_image_once(predict):
    for name in ("in/z/0.png", "in/old.maps/overlays/0.png.jpg", "beside/1.png", "elsewhere/2.png"):
        write_image(Path(name), 0)
    for link, target in {"in/z/loop": "..", "in/a": "z", "in/up": "..", "in/more": "../elsewhere"}.items():
        Path(link).symlink_to(target)
    assert predict("in") == 0 and [row["image"] for row in read_prediction_rows()] == [
        "more/2.png",
        "z/0.png",
    ]


@pytest.mark.parametrize(
    ("mode", "crop_pct"), [("center", 0.95), ("center", 1.0), ("squash", 1.0), ("border", 1.0)]
)
def test_frames_use_the_crop_of_the_model_metadata(mode, crop_pct, predict, seen, monkeypatch):
    cfg = timm.models._registry._model_pretrained_cfgs["test_resnet"]
    monkeypatch.setattr(cfg, "crop_mode", mode)
    monkeypatch.setattr(cfg, "crop_pct", crop_pct)
    torch.save((network := timm.create_model("test_resnet", num_classes=3)).state_dict(), "bare.pt")
    write_input(make_noise(0, 271, 480, 3), "wide.png")
    architecture = ("MODEL.ARCH", "test_resnet")
    assert predict("in", *architecture, model="bare.pt") == 0
    assert predict("in", "--out", "whole.csv", *architecture, "INPUT.CROP", "whole", model="bare.pt") == 0
    image, data_config = Image.open("in/wide.png"), timm.data.resolve_model_data_config(network)
    assert_pixels_close(
        seen[0], timm.data.create_transform(**data_config, normalize=False)(image).permute(1, 2, 0).numpy()
    )
    assert_pixels_close(
        seen[1], image.resize((160, 160), Image.Resampling[data_config["interpolation"].upper()])
    )


def write_video(name, count=60, times=None, first=0):
    """Frame n has the gray level 4n."""
    with av.open(name, "w", options={"movflags": "faststart"} if name.endswith("mp4") else {}) as video:
        stream = video.add_stream("h264", rate=25, width=32, height=32, options={"g": "10", "qp": "4"})
        for index in range(count):
            pixels = (4 * (first + index) + make_noise(index, 32, 32, 1) // 64).repeat(3, 2)
            (frame := av.VideoFrame.from_ndarray(pixels)).pts = times[index] if times else index
            video.mux(stream.encode(frame))
        video.mux(stream.encode())


def get_packet_offset(name, packet):
    with av.open(name) as video:
        return [demuxed.pos for demuxed in video.demux()][packet]


@pytest.mark.parametrize("name", ["clip.mp4", "clip.mkv"])
@pytest.mark.parametrize("damage", ["hole", "cut"])
def test_video_frames_preserve_indices_and_count_lost_frames(name, damage, predict, seen, capsys):
    write_video(name)
    content, (start, end) = Path(name).read_bytes(), (get_packet_offset(name, packet) for packet in (20, 30))
    Path(name).write_bytes(content[:start] + (bytes(end - start) + content[end:]) * (damage == "hole"))
    assert predict(name) == predict(name) == 0
    indices = [int(row["image"]) for row in read_prediction_rows()]
    assert indices[:20] == list(range(20)) and indices[-1] == (59 if damage == "hole" else 19)
    assert indices == [round((image.mean() - 1.5) / 4) for image in seen]
    assert f"{60 - len(indices)} of the 60 frames" in capsys.readouterr().err and len(indices) <= 50


@pytest.mark.parametrize("name", ["clip.mp4", "clip.mkv", "clip.ts", "clip.h264"])
def test_video_frames_accept_a_variable_frame_rate(name, predict, capsys):
    write_video(name, 8, times=[0, 1, 2, 9, 10, 11, 30, 31])
    assert predict(name) == 0 and [row["image"] for row in read_prediction_rows()] == list("01234567")
    assert "damage" not in capsys.readouterr().err


def test_video_frames_allow_appending_but_not_replacement(predict, capsys):
    write_video("whole.mkv", 30)
    Path("clip.mkv").write_bytes(Path("whole.mkv").read_bytes()[: get_packet_offset("whole.mkv", 20)])
    assert predict("clip.mkv") == 0 and len(read_prediction_rows()) == 20
    Path("whole.mkv").replace("clip.mkv")
    assert predict("clip.mkv") == 0 and len(written := read_prediction_rows()) == 30
    write_video("clip.mkv", 30, first=9)
    assert (
        predict("clip.mkv") == 1
        and "has been replaced" in capsys.readouterr().err
        and read_prediction_rows() == written
    )


@pytest.mark.parametrize(
    "matrix", [(-1, 0, 0, 1), (1, 0, 0, -1), (0, 1, -1, 0), (0, -1, 1, 0), (0, 1, 1, 0), (0, -1, -1, 0)]
)
def test_video_frames_apply_the_display_matrix(matrix, predict, seen):
    with av.open("clip.mov", "w") as video:
        stream = video.add_stream("png", rate=5, width=32, height=32, pix_fmt="rgb24")
        video.mux([*stream.encode(av.VideoFrame.from_ndarray(COLOR)), *stream.encode()])
    content, (a, b, c, d) = bytearray(Path("clip.mov").read_bytes()), matrix
    struct.pack_into(">5i", content, content.index(b"tkhd") + 44, *(65536 * v for v in (a, b, 0, c, d)))
    Path("clip.mov").write_bytes(content)
    assert predict("clip.mov") == 0
    y, x = np.indices((32, 32)) - 15.5  # the stored point (x, y) is shown at (ax + cy, bx + dy)
    assert_pixels_close(
        seen[0][(b * x + d * y + 15.5).astype(int), (a * x + c * y + 15.5).astype(int)], COLOR
    )


def test_video_frames_decode_bt709(predict, seen):
    with av.open("clip.mp4", "w") as video:
        stream = video.add_stream("h264", rate=5, width=32, height=32)
        stream.codec_context.colorspace = 1
        planes = np.repeat(np.uint8([63, 102, 240]), [32, 8, 8])[:, None].repeat(32, 1)
        video.mux([*stream.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")), *stream.encode()])
    assert predict("clip.mp4") == 0
    assert_pixels_close(seen[0], np.uint8([[[255, 0, 0]]]), tolerance=1)
