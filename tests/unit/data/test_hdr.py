from io import BytesIO
from types import SimpleNamespace

import av
import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from tta_methods.data.decoding import convert_pil_image, read_image
from tta_methods.inference.video import VideoFrames

PQ, HLG, BT2020 = 16, 18, 9
SRGB_COLORS = np.array([[255, 255, 255], [128, 128, 128], [0, 0, 0], [200, 90, 60], [70, 110, 190]])


def encode_hdr(transfer):
    """Return 32-pixel squares of `SRGB_COLORS` as a BT.2100 signal in [0, 1], with white at 203 nits."""
    linear = np.where(SRGB_COLORS > 10, ((SRGB_COLORS / 255 + 0.055) / 1.055) ** 2.4, 1e-9)
    to_bt2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
    nits = 203 * linear @ to_bt2020.T
    if transfer == PQ:
        power = (nits / 10000) ** 0.1593017578125
        signal = ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    else:
        scene = nits / 1000 * (nits @ [0.2627, 0.6780, 0.0593] / 1000)[:, None] ** (-0.2 / 1.2)
        logarithmic = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
        signal = np.where(scene <= 1 / 12, np.sqrt(3 * scene), logarithmic)
    return signal[None].repeat(32, 0).repeat(32, 1)


def assert_srgb_colors(image, tolerance):
    np.testing.assert_allclose(np.asarray(image)[16, 16::32], SRGB_COLORS, atol=tolerance)


@pytest.mark.parametrize("transfer", [PQ, HLG])
def test_video_frames_convert_hdr_to_srgb(transfer, tmp_path):
    red, _, blue = (signal := encode_hdr(transfer)).transpose(2, 0, 1)
    luma = signal @ [0.2627, 0.6780, 0.0593]
    chroma = [512 + 896 * plane[::2, ::2] for plane in ((blue - luma) / 1.8814, (red - luma) / 1.4746)]
    frame = av.VideoFrame(160, 32, "yuv420p10le")
    for plane, values in zip(frame.planes, [64 + 876 * luma, *chroma], strict=True):
        padding = plane.line_size // 2 - values.shape[1]
        plane.update(np.pad(values.round(), ((0, 0), (0, padding))).astype("<u2").tobytes())
    with av.open(tmp_path / "hdr.mp4", "w") as video:
        stream = video.add_stream("libx264", 30, {"qp": "0"}, width=160, height=32, pix_fmt="yuv420p10le")
        codec = stream.codec_context
        codec.color_trc, codec.color_primaries, codec.colorspace = transfer, BT2020, BT2020
        video.mux([*stream.encode(frame), *stream.encode()])
    reader = SimpleNamespace(
        get_reduction_factor=lambda *_: 1, images_per_read=1, create_frame=lambda image, *_: image
    )
    (image,) = VideoFrames(tmp_path / "hdr.mp4").read_frames((), reader)
    assert_srgb_colors(image, tolerance=3)


@pytest.mark.parametrize("transfer", [PQ, HLG])
@pytest.mark.parametrize("container", ["PNG", "AVIF", "TIFF"])
def test_read_image_converts_hdr_to_srgb(transfer, container):
    cicp = bytes([BT2020, transfer, 0, 1])
    (chunks := PngImagePlugin.PngInfo()).add(b"cICP", cicp)
    options = {
        "PNG": {"pnginfo": chunks},
        "AVIF": {"quality": 100, "subsampling": "4:4:4"},
        "TIFF": {"icc_profile": bytes(128) + b"cicp" + bytes(4) + cicp},
    }[container]
    image = Image.fromarray((255 * encode_hdr(transfer)).round().astype(np.uint8))
    image.save(file := BytesIO(), container, **options)
    content = file.getvalue().replace(b"nclx\0\x01\0\x0d", b"nclx" + bytes([0, BT2020, 0, transfer]))
    assert_srgb_colors(read_image(content), tolerance=8)
    assert_srgb_colors(convert_pil_image(Image.open(BytesIO(content)), None), tolerance=8)
