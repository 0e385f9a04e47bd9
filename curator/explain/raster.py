"""Drawing in images of 256 colors. Their PNGs encode over ten times as fast as RGB, and need no `matplotlib`."""

import io
from functools import cache

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont
from PIL.PngImagePlugin import PngInfo

from curator.types import Floats, Ints

Box = tuple[int, int, int, int]
"""Left, top, width and height, in pixels."""

_SUPERSAMPLING = 3  # curves are drawn at this scale and reduced, since Pillow does not antialias lines
_LINE_WIDTH = 2  # pixels
_DASH_PIXELS, _GAP_PIXELS = 6, 3
_MIN_COVERAGE = 16  # of 255: a fainter pixel of text or of a curve does not overwrite the image

_load_font = cache(ImageFont.load_default)


def convert_to_pixels(values: Floats, width: int, height: int) -> Ints:
    """Convert (frames, bins) values from 0 to 1 to a uint8 image, with low frequencies at the bottom."""
    image = Image.fromarray((values.T[::-1].clip(0, 1) * 255).astype(np.uint8))
    return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))


def look_up_pairs(table: Ints, rows: Ints, columns: Ints) -> Ints:
    """Return `table[rows, columns]` for a 256 x 256 table, faster than NumPy's indexing."""
    return table.take(rows.astype(np.uint16) << 8 | columns)


class Palette:
    def __init__(self, colors: Floats, background: str) -> None:
        """`colors` is (at most 256, 3), from 0 to 255. Text and curves are antialiased against `background`."""
        self.colors, self._background = colors.round().astype(np.float32), np.array(ImageColor.getrgb(background))
        self._ramps: dict[str, Ints] = {}

    def find_nearest(self, rgb: Floats) -> Ints:
        """Map (..., 3) colors to the uint8 indices of the nearest palette entries."""
        distances = np.square(self.colors).sum(1) - 2 * rgb.astype(np.float32) @ self.colors.T
        return distances.argmin(-1).astype(np.uint8)

    def get_ramp(self, color: str) -> Ints:
        """Return the 256 indices from the background to `color`."""
        if color not in self._ramps:
            self._ramps[color] = self.find_nearest(np.linspace(self._background, ImageColor.getrgb(color), 256))
        return self._ramps[color]


class Canvas:
    def __init__(self, pixels: Ints, palette: Palette) -> None:
        """`pixels` is (height, width) uint8 indices into `palette`, and is modified in place."""
        self.pixels, self.palette = pixels, palette

    def get_region(self, box: Box) -> Ints:
        left, top, width, height = box
        return self.pixels[top : top + height, left : left + width]

    def fill_box(self, box: Box, color: str) -> None:
        self.get_region(box)[:] = self.palette.get_ramp(color)[-1]

    def draw_text(self, position: tuple[float, float], text: str, color: str, size: int, anchor: str = "lm") -> None:
        """`anchor` is Pillow's: the point of the text that lies at `position`."""
        font = _load_font(size)
        left, top, right, bottom = map(int, font.getbbox(text, anchor=anchor))
        mask = Image.new("L", (right - left, bottom - top))
        ImageDraw.Draw(mask).text((-left, -top), text, 255, font, anchor)
        self._draw_mask(round(position[0]) + left, round(position[1]) + top, mask, color)

    def draw_curve(self, box: Box, x: Floats, y: Floats, color: str, *, is_dashed: bool = False) -> None:
        """`x` and `y` run from 0 to 1 across `box`, with `y` upwards."""
        left, top, width, height = box
        points = np.stack([x * width, (1 - y) * (height - _LINE_WIDTH) + _LINE_WIDTH / 2], 1)
        mask = Image.new("L", (width * _SUPERSAMPLING, height * _SUPERSAMPLING))
        draw = ImageDraw.Draw(mask)
        for stroke in _split_into_dashes(points) if is_dashed else points[None]:
            draw.line((stroke * _SUPERSAMPLING).ravel().tolist(), 255, _LINE_WIDTH * _SUPERSAMPLING)
        self._draw_mask(left, top, mask.reduce(_SUPERSAMPLING), color)

    def _draw_mask(self, left: int, top: int, mask: Image.Image, color: str) -> None:
        region = self.get_region((left, top, *mask.size))
        coverage = np.asarray(mask)[: region.shape[0], : region.shape[1]]
        np.copyto(region, self.palette.get_ramp(color).take(coverage), where=coverage >= _MIN_COVERAGE)

    def encode_png(self, metadata: PngInfo | None = None) -> bytes:
        image, png = Image.fromarray(self.pixels), io.BytesIO()
        image.putpalette(self.palette.colors.astype(np.uint8).tobytes())
        image.save(png, "png", compress_level=1, pnginfo=metadata)
        return png.getvalue()


def _split_into_dashes(points: Floats) -> Floats:
    """Map a polyline's (n, 2) points to (dashes, 3, 2), at equal steps of arc length."""
    distances = np.r_[0, np.hypot(*np.diff(points, axis=0).T).cumsum()]
    samples = np.arange(0, distances[-1], _DASH_PIXELS + _GAP_PIXELS)[:, None] + np.linspace(0, _DASH_PIXELS, 3)
    return np.stack([np.interp(samples, distances, coordinates) for coordinates in points.T], 2)
