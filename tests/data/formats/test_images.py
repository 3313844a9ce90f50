import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from image_files import noise
from PIL import Image, PngImagePlugin

from regrow.base.errors import InputError
from regrow.data.formats.images import read_image, walk
from regrow.tasks.image.preprocessing import Preprocessing

# How the stored rows and columns lie for each EXIF orientation, from the standard's table.
STORED = {
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.swapaxes(0, 1),
    6: np.rot90,
    7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


def with_palette(colour):
    image = Image.new("P", (8, 8), 1)
    image.putpalette([0, 0, 0, *colour])
    return image


@pytest.mark.parametrize(
    ("image", "saving", "colour"),
    [
        (Image.new("CMYK", (8, 8), (0, 255, 155, 0)), {"format": "JPEG", "quality": 100}, (255, 0, 100)),
        (Image.new("L", (8, 8), 90), {"format": "JPEG"}, (90, 90, 90)),
        (Image.new("1", (8, 8), 1), {"format": "PNG"}, (255, 255, 255)),
        (with_palette((10, 200, 30)), {"format": "GIF"}, (10, 200, 30)),
        (with_palette((10, 200, 30)), {"format": "PNG", "transparency": 1}, (255, 255, 255)),
        (Image.new("RGBA", (8, 8), (0, 55, 255, 102)), {"format": "PNG"}, (153, 175, 255)),
        (Image.new("LA", (8, 8), (0, 0)), {"format": "PNG"}, (255, 255, 255)),
        (Image.new("I;16", (8, 8), 100 * 257), {"format": "PNG"}, (100, 100, 100)),
        (Image.new("I;16", (8, 8), 100 * 257), {"format": "TIFF"}, (100, 100, 100)),
        (Image.new("F", (8, 8), 0.4), {"format": "TIFF"}, (102, 102, 102)),
        (Image.new("RGB", (8, 8), (1, 2, 3)), {"format": "WEBP", "lossless": True}, (1, 2, 3)),
    ],
)
def test_every_mode_has_three_channels_and_its_brightness_whatever_the_file_is_called(tmp_path, image, saving, colour):
    image.save(tmp_path / "a.JPEG", **saving)
    np.testing.assert_allclose(read_image(tmp_path / "a.JPEG"), np.broadcast_to(colour, (8, 8, 3)), atol=1)


@pytest.mark.parametrize("orientation", STORED)
def test_a_turned_image_is_set_upright(tmp_path, orientation):
    upright, exif = noise(4, 6, 3), Image.Exif()
    exif[274] = orientation
    Image.fromarray(STORED[orientation](upright)).save(tmp_path / "a.png", exif=exif)
    np.testing.assert_array_equal(read_image(tmp_path / "a.png"), upright)


@pytest.mark.parametrize("kind", ["profile", "text"])
def test_a_png_with_megabytes_of_metadata_is_read_and_set_upright(tmp_path, kind):
    upright, text = noise(4, 6, 3), PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", 'tiff:Orientation="6"' + " " * (2 << 20) * (kind == "text"), zip=True)
    profile = bytes(2 << 20) if kind == "profile" else None
    Image.fromarray(STORED[6](upright)).save(tmp_path / "a.png", pnginfo=text, icc_profile=profile)
    np.testing.assert_array_equal(read_image(tmp_path / "a.png"), upright)


def test_metadata_that_expands_too_far_is_refused_with_the_limit(tmp_path):
    Image.new("L", (1, 1)).save(tmp_path / "a.png", icc_profile=bytes(65 << 20))
    with pytest.raises(InputError, match=r"a\.png: its text or colour profile takes more than 64 MiB"):
        read_image(tmp_path / "a.png")


@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize(("kept", "reason"), [(0, "it is empty"), (2, "none of JPEG"), (900, "truncated")])
def test_a_file_cut_short_is_named(tmp_path, suffix, kept, reason):
    Image.fromarray(noise(64, 64, 3)).save(path := tmp_path / f"cut.{suffix}")
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(InputError, match=f"cut.{suffix}: .*{reason}"):
        read_image(path)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [13_300, 2**30])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, side):
    Image.new("L", (1, 1)).save(path := tmp_path / "huge.png")
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(InputError, match=r"huge\.png: it has more than 175,000,000 pixels"):
        read_image(path)


@pytest.mark.parametrize(("size", "resized"), [((50, 37), (43, 32)), ((90, 200), (32, 71)), ((9, 9), (32, 32))])
def test_the_centre_crop_is_that_of_the_resized_image(size, resized):
    image = Image.fromarray(noise(size[1], size[0], 3))
    left, top = ((side - 28) // 2 for side in resized)
    expected = np.asarray(image.resize(resized, Image.Resampling.BILINEAR))[top : top + 28, left : left + 28]
    pixels = Preprocessing(shape=(3, 28, 28), center_crop=0.875).pixels(image)
    np.testing.assert_allclose(pixels.transpose(1, 2, 0).astype(int), expected, atol=1)


@pytest.mark.skipif("REGROW_TEST_DATA" not in os.environ, reason="needs real data in REGROW_TEST_DATA")
def test_awkward_files_load_upright_and_at_the_right_brightness():
    root = Path(os.environ["REGROW_TEST_DATA"], "awkward-images")
    paths = [root / os.fsdecode(name) for name in walk(root).names]
    loaded = {path.name: np.asarray(read_image(path, 200), int) for path in paths}
    assert len(loaded) == 34
    assert all(pixels.shape[2] == 3 for pixels in loaded.values())

    def distance(first, second):
        return np.abs(loaded[first] - loaded[second]).mean()

    assert all(distance("Portrait_1.jpg", f"Portrait_{number}.jpg") < 4 for number in range(2, 9))
    assert max(distance("hopper.bmp", "hopper.jpg"), distance("hopper.bmp", "hopper.webp")) < 8
    assert distance("pil_sample_cmyk.jpg", "pil_sample_rgb.jpg") < 8
    assert distance("pil123p.png", "pil123rgba.png") < 8
    assert loaded["hopper_gray.jpg"].mean() == pytest.approx((loaded["hopper.bmp"] @ [0.3, 0.59, 0.11]).mean(), abs=2)
    for path in (path for path in paths if path.suffix == ".png"):
        with Image.open(path) as image:
            if image.mode == "I;16":
                expected = np.asarray(image)[..., None] / 257
            else:
                colours, alpha = np.split(np.asarray(image.convert("RGBA")) / 255, [3], axis=2)
                expected = 255 * (colours * alpha + 1 - alpha)
        assert np.abs(loaded[path.name] - expected).max() <= 1, path
