"""Decodes a request's images from data URLs, with limits on their number, size and memory use."""

import base64
import io
import math

from PIL import ExifTags, Image, ImageOps

from emberline.protocol.base import invalid

MAX_IMAGES = 16
MAX_IMAGE_BYTES = 20 * 2**20
MAX_PIXELS = 64_000_000  # of all images in a request
MAX_DECODER_BYTES = 400_000_000
MAX_ASPECT = 200  # many processors scale the short side to a fixed length, however long the other gets
KEPT_PIXELS = 2 * 4096**2  # shared equally by a request's images, of which one takes at most half

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_STRIP_PIXELS = 2**19


def read_images(urls: list[str]) -> list[Image.Image]:
    """Opens one image at a time, since even a header can decompress to many megabytes."""
    if len(urls) > MAX_IMAGES:
        raise invalid("messages", f"a request holds at most {MAX_IMAGES} images")
    try:
        if sum(_checked_pixels(_open(url)) for url in urls) > MAX_PIXELS:
            raise Image.DecompressionBombError
        return [_upright(_decode(url, KEPT_PIXELS // max(2, len(urls)))) for url in urls]
    except Image.DecompressionBombError:
        raise invalid("messages", f"the images hold more than {MAX_PIXELS:,} pixels") from None
    except (OSError, ValueError, SyntaxError, EOFError):
        why = f"an image's data URL holds no whole image. Send one of {', '.join(_FORMATS)} in base64"
        raise invalid("messages", why) from None


def _open(url: str) -> Image.Image:
    data = url.partition(";base64,")[2]
    if len(data) * 3 // 4 > MAX_IMAGE_BYTES + 2:  # base64 padding adds up to two bytes
        raise invalid("messages", f"an image is larger than {MAX_IMAGE_BYTES:,} bytes")
    return Image.open(io.BytesIO(base64.b64decode(data)), formats=_FORMATS)


def _checked_pixels(image: Image.Image) -> int:
    if max(image.size) > MAX_ASPECT * min(image.size):
        raise invalid("messages", f"one side of an image is more than {MAX_ASPECT} times the other")
    # WebP's decoder holds four copies, and JPEG's may hold 16 bits for every sample.
    pixel_bytes = {"WEBP": 16, "PNG": 4, "GIF": 4}.get(image.format or "", 2 * len(image.getbands()))
    pixels, most = image.width * image.height, MAX_DECODER_BYTES // pixel_bytes
    if most < pixels <= MAX_PIXELS:
        raise invalid("messages", f"a {image.format} image in {image.mode} may have at most {most:,} pixels")
    return pixels


def _decode(url: str, most_pixels: int) -> Image.Image:
    """Converts and shrinks one strip at a time, so that the full-size image is never copied."""
    image = _open(url)
    factor = _shrinking(image, most_pixels)
    image.draft(None, (image.width // factor, image.height // factor))  # a JPEG shrinks as it is decoded
    factor, (width, height) = _shrinking(image, most_pixels), image.size
    kept = Image.new("RGB", (math.ceil(width / factor), math.ceil(height / factor)))
    rows = factor * math.ceil(_STRIP_PIXELS / width / factor)
    for top in range(0, height, rows):
        strip = image.crop((0, top, width, min(top + rows, height)))
        kept.paste(_on_white(strip).reduce(factor), (0, top // factor))
    kept.getexif()[ExifTags.Base.Orientation] = image.getexif().get(ExifTags.Base.Orientation, 1)
    return kept


def _shrinking(image: Image.Image, most_pixels: int) -> int:
    return math.ceil(math.sqrt(image.width * image.height / most_pixels))


def _upright(image: Image.Image) -> Image.Image:
    ImageOps.exif_transpose(image, in_place=True)
    return image


def _on_white(image: Image.Image) -> Image.Image:
    if image.mode == "I;16":  # converting would clip it to white
        image = image.point(lambda grey: grey / 257)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
