"""Laying captioned images out as one picture."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass

from PIL import Image, ImageDraw, ImageFont

from cachecomp.tools.names import printable

TILE, GAP, LINE = 160, 4, 22
_MARGIN, _TILES_ACROSS, _FONT_SIZE = 14, 10, 14
_PAPER, _EMPTY, _INK, _FAINT = "white", "#ececec", "black", "#666666"
# Pillow looks for these among the system's fonts. Its own covers little beyond ASCII.
_FONTS = ("DejaVuSans.ttf", "Arial Unicode.ttf", "arial.ttf", "NotoSansCJK-Regular.ttc", "wqy-microhei.ttc", "msyh.ttc")
Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


@dataclass(frozen=True)
class CaptionedSample:
    """One sample as `preview` shows it."""

    caption: str
    images: list[Image.Image]  # The stored one, then the live ones.


def draw_sheet(sections: Sequence[tuple[str, Sequence[CaptionedSample]]]) -> Image.Image:
    """Draw sections, each a heading and a grid of samples. A section's samples have equally many images."""
    grids = []
    for _, entries in sections:
        tiles = len(entries[0].images)
        across = min(len(entries), max(1, _TILES_ACROSS // tiles))
        grids.append((tiles * (TILE + GAP) + _MARGIN, across, -(-len(entries) // across)))
    pitch = LINE + TILE + 2 * GAP
    width = _MARGIN + max(4 * TILE, *(entry_width * across for entry_width, across, _ in grids))
    sheet = Image.new("RGB", (width, _MARGIN + sum(2 * LINE + down * pitch + _MARGIN for _, _, down in grids)), _PAPER)
    draw, top = ImageDraw.Draw(sheet), _MARGIN
    for (heading, entries), (entry_width, across, down) in zip(sections, grids, strict=True):
        _write(draw, (_MARGIN, top), heading, width - 2 * _MARGIN, _INK)
        for number, entry in enumerate(entries):
            left, y = _MARGIN + number % across * entry_width, top + 2 * LINE + number // across * pitch
            _write(draw, (left, y), entry.caption, entry_width - _MARGIN - GAP, _INK)
            for place, image in enumerate(entry.images):
                x = left + place * (TILE + GAP)
                sheet.paste(_tile(image), (x, y + LINE))
                if number < across:
                    _write(draw, (x, top + LINE), "live" if place else "stored", TILE, _FAINT)
        top += 2 * LINE + down * pitch + _MARGIN
    return sheet


def _tile(image: Image.Image) -> Image.Image:
    """Scale an image to fit a square tile, and centre it there."""
    scale = TILE / max(image.size)
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    fitted = image.convert("RGBA").resize(size, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.LANCZOS)
    tile = Image.new("RGB", (TILE, TILE), _EMPTY)
    tile.paste(fitted, ((TILE - size[0]) // 2, (TILE - size[1]) // 2), fitted)
    return tile


def _write(draw: ImageDraw.ImageDraw, corner: tuple[int, int], text: str, room: int, colour: str) -> None:
    """Draw a line of text, shortened to fit `room` pixels."""
    text, font = legible(printable(text[:room]))
    shown, kept = text, len(text)
    while kept and font.getlength(shown) > room:
        kept = kept * 19 // 20
        shown = f"{text[:kept]}..."
    draw.text(corner, shown, colour, font)


def legible(text: str) -> tuple[str, Font]:
    """Choose the font that has most of a text's characters.

    Returns the text with the rest as escapes, which unlike boxes can be told apart, and the font.
    """
    font = max(_fonts(), key=lambda font: sum(_has(font, sign) for sign in text))
    return "".join(sign if _has(font, sign) else ascii(sign)[1:-1] for sign in text), font


@functools.cache
def _fonts() -> list[Font]:
    fonts: list[Font] = []
    for name in _FONTS:
        with contextlib.suppress(OSError):
            fonts.append(ImageFont.truetype(name, _FONT_SIZE))
    return [*fonts, ImageFont.load_default(_FONT_SIZE)]


@functools.cache
def _has(font: Font, sign: str) -> bool:
    return sign.isascii() or bytes(font.getmask(sign)) != bytes(font.getmask("\U0010ffff"))
