"""Data URLs to pictures, within limits."""

import base64
import io

from PIL import Image, ImageOps

from emberline.protocol.request import invalid

MAX_IMAGES = 16
MAX_IMAGE_BYTES = 20 * 2**20
MAX_PIXELS = 64_000_000  # of all images in a request

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")


def read_images(urls: list[str]) -> list[Image.Image]:
    if len(urls) > MAX_IMAGES:
        raise invalid("messages", f"a request holds at most {MAX_IMAGES} images")
    try:
        images = list(map(_open, urls))
        if sum(image.width * image.height for image in images) > MAX_PIXELS:  # known before they are decoded
            raise Image.DecompressionBombError
        return [_upright_on_white(image) for image in images]
    except Image.DecompressionBombError:
        raise invalid("messages", f"the images hold more than {MAX_PIXELS:,} pixels") from None
    except (OSError, ValueError, SyntaxError):
        raise invalid("messages", f"an image is no whole {', '.join(_FORMATS)} file in base64") from None


def _open(url: str) -> Image.Image:
    data = url.partition(";base64,")[2]
    if len(data) * 3 // 4 > MAX_IMAGE_BYTES + 2:  # padding counts for up to two
        raise invalid("messages", f"an image is larger than {MAX_IMAGE_BYTES:,} bytes")
    return Image.open(io.BytesIO(base64.b64decode(data)), formats=_FORMATS)


def _upright_on_white(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode == "I;16":  # converting would clip it to white
        image = image.point(lambda grey: grey / 257)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
