"""Photographs and unusual image files for the tests, all made from the one photograph that matplotlib ships."""

import itertools
import struct
import zlib

import numpy as np
from matplotlib import cbook
from PIL import ExifTags, Image

# Width and height: ImageNet's usual ones, odd ones, and some smaller than a crop of 224.
SIZES = [(500, 375), (375, 500), (500, 333), (512, 600), (257, 256), (213, 160), (120, 171), (801, 533)]
ENCODINGS = [
    ("RGB", {"subsampling": "4:2:0", "quality": 75}),
    ("RGB", {"subsampling": "4:2:2", "quality": 90}),
    ("RGB", {"subsampling": "4:4:4", "quality": 96}),
    ("RGB", {"progressive": True}),
    ("L", {}),
    ("CMYK", {}),
]
# By PNG's number for a colour type: its channels, and the bit depths that it allows.
PNG_TYPES = {0: (1, [1, 2, 4, 8, 16]), 2: (3, [8, 16]), 3: (1, [1, 2, 4, 8]), 4: (2, [8, 16]), 6: (4, [8, 16])}


def write_all(root):
    """Fill a folder with imagenet/ and odd-images/, laid out and named like those under CACHECOMP_TEST_DATA."""
    with cbook.get_sample_data("grace_hopper.jpg") as file:
        photo = Image.open(file).convert("RGB")
    write_photos(photo, new_folder(root / "imagenet/group0"), new_folder(root / "imagenet/group1"))
    write_orientations(photo, new_folder(root / "odd-images/exif"))
    write_formats(photo.resize((67, 75)), new_folder(root / "odd-images/formats"))
    write_pngs(photo.resize((29, 32)), new_folder(root / "odd-images/pngsuite"))
    return root


def new_folder(path):
    path.mkdir(parents=True)
    return path


def write_photos(photo, *classes):
    """Every size in every encoding, each showing another part of the photograph."""
    random = np.random.default_rng(0)
    for number, (size, (mode, options)) in enumerate(itertools.product(SIZES, ENCODINGS)):
        left, top, right, bottom = random.integers(0, 120, 4).tolist()
        part = photo.resize(size, box=(left, top, photo.width - right, photo.height - bottom))
        part.convert(mode).save(classes[number % len(classes)] / f"{number:03}.JPEG", **options)


def write_orientations(photo, folder):
    for orientation, degrees in [(1, 0), (3, 180), (6, 90)]:
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        photo.rotate(degrees, expand=True).save(folder / f"Portrait_{orientation}.jpg", exif=exif)


def write_formats(photo, folder):
    grey = photo.convert("L")
    translucent = Image.merge("RGBA", [*photo.split(), grey])
    grey.save(folder / "grey.jpg")
    photo.convert("CMYK").save(folder / "cmyk.jpg")
    photo.save(folder / "progressive.jpg", progressive=True)
    photo.save(folder / "lossless.webp", lossless=True)
    photo.save(folder / "lossy.webp")
    translucent.save(folder / "lossy-with-alpha.webp")
    photo.save(folder / "colour.bmp")
    photo.quantize().save(folder / "palette.bmp")
    photo.quantize().save(folder / "opaque.gif")
    photo.quantize().save(folder / "transparent.gif", transparency=0)
    deep = np.asarray(grey, np.uint16) * 251
    Image.fromarray(deep).save(folder / "16bit.little-endian.tif")
    Image.frombytes("I;16B", grey.size, deep.astype(">u2").tobytes()).save(folder / "16bit.big-endian.tif")


def write_pngs(photo, folder):
    """Every colour type at every depth, under PngSuite's names. Pillow can write only some of them."""
    colour, grey = np.asarray(photo), np.asarray(photo.convert("L"))
    by_channels = {1: grey, 2: np.dstack([grey, grey[::-1]]), 3: colour, 4: np.dstack([colour, grey[::-1]])}
    for colour_type, (channels, depths) in PNG_TYPES.items():
        for depth in depths:
            values = by_channels[channels].reshape(photo.height, -1)
            if depth == 16:
                rows = (values.astype(np.uint16) * 251).astype(">u2")
            else:
                leading_bits = np.unpackbits(values[..., None], axis=2)[..., :depth]
                rows = np.packbits(leading_bits.reshape(photo.height, -1), axis=1)
            chunks = {b"IHDR": struct.pack(">IIBBBBB", *photo.size, depth, colour_type, 0, 0, 0)}
            if colour_type == 3:
                chunks[b"PLTE"] = np.random.default_rng(0).bytes(3 << depth)
            chunks[b"IDAT"] = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
            chunks[b"IEND"] = b""
            data = b"\x89PNG\r\n\x1a\n"
            for name, body in chunks.items():
                data += struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))
            (folder / f"basn{colour_type}{'g_cpa_a'[colour_type]}{depth:02}.png").write_bytes(data)
