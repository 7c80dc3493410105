import numpy as np
import pytest
from PIL import Image

from tests.helpers.images import make_image, make_noise
from tta_methods import InputError
from tta_methods.data.decoding import read_image
from tta_methods.data.images import crop_like_imagenet_c


def test_crop_like_imagenet_c_crops_256_and_keeps_224():
    pixels = make_noise(0, 256, 256, 3)
    assert np.array_equal(crop_like_imagenet_c(Image.fromarray(pixels), (224, 224)), pixels[16:240, 16:240])
    assert np.array_equal(
        crop_like_imagenet_c(Image.fromarray(pixels[:224, :224]), (224, 224)), pixels[:224, :224]
    )


def test_crop_like_imagenet_c_downscales_large_and_upscales_small_images():
    large, small = Image.fromarray(make_noise(0, 512, 768, 3)), make_image(0, side=8)
    assert np.array_equal(
        crop_like_imagenet_c(large, (224, 224)), large.resize((384, 256)).crop((80, 16, 304, 240))
    )
    assert np.array_equal(crop_like_imagenet_c(small, (64, 64)), small.resize((64, 64)))


def test_crop_like_imagenet_c_reaches_any_size():
    for height, width, *size in np.random.default_rng(0).integers(1, 300, (300, 4)).tolist():
        cropped = np.asarray(crop_like_imagenet_c(Image.new("L", (width, height), 200), size))
        assert list(cropped.shape) == size and (cropped == 200).all()


@pytest.mark.parametrize(("mode", "suffix"), [("L", "png"), ("RGBA", "png"), ("P", "gif"), ("CMYK", "tif")])
def test_read_image_converts_other_modes_to_rgb(mode, suffix, tmp_path):
    Image.new("RGB", (4, 4), (102, 102, 102)).convert(mode).save(tmp_path / f"a.{suffix}")
    assert read_image(tmp_path / f"a.{suffix}").getpixel((0, 0)) == (102, 102, 102)


def test_read_image_handles_16_bits_and_exif_orientation(tmp_path):
    Image.fromarray(np.full((2, 3), 102 * 257, np.uint16)).save(tmp_path / "deep.png")
    assert read_image(tmp_path / "deep.png").getpixel((0, 0)) == (102, 102, 102)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (3, 2)).save(tmp_path / "turned.jpg", exif=exif)
    assert read_image(tmp_path / "turned.jpg").size == (2, 3)


def test_read_image_names_a_truncated_file(tmp_path):
    path = tmp_path / "cut.jpg"
    make_image(0, side=200).save(path)
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(InputError, match=r"cut\.jpg"):
        read_image(path)
