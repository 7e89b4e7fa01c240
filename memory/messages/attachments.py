"""Estimates what a provider charges for an image, a file or encrypted content. Each errs on the high side."""

import base64
import math
import struct
from collections.abc import Mapping

IMAGES = ("image", "image_url", "input_image", "computer_screenshot")
SOUNDS = ("audio", "input_audio")
ATTACHMENTS = (*IMAGES, *SOUNDS, "file", "input_file", "document", "video")

IMAGE_TOKENS = 1600  # providers scale a larger image down to about this
LOW_DETAIL_TOKENS = 85
TILE_TOKENS, TILE_PIXELS = 170, 512  # OpenAI's price
PIXELS_PER_TOKEN = 750  # Anthropic's
SOUND_BYTES_PER_TOKEN = 500
FILE_BYTES_PER_TOKEN = 50
ENCRYPTED_CHARS_PER_TOKEN = 6
HEADER_CHARS = 1 << 17  # of base64, in which an image's size is looked for

_HOLDERS = ("source", "image_url", "file", "input_audio")
_PAYLOADS = ("data", "base64", "file_data", "url", "image_url")


def attachment_tokens(part: Mapping[str, object]) -> int:
    fields = dict(part)
    for name in _HOLDERS:
        if isinstance(inner := part.get(name), Mapping):
            fields.update(inner)
    payload = next((value for name in _PAYLOADS if isinstance(value := fields.get(name), str | bytes)), b"")
    if part.get("type") in IMAGES:
        return LOW_DETAIL_TOKENS if fields.get("detail") == "low" else _image_tokens(payload)
    size = len(payload) * 3 // 4 if isinstance(payload, str) else len(payload)
    if part.get("type") in SOUNDS and size:
        return 1 + size // SOUND_BYTES_PER_TOKEN
    return max(IMAGE_TOKENS, size // FILE_BYTES_PER_TOKEN)


def encrypted_tokens(content: object) -> int:
    return len(content) // ENCRYPTED_CHARS_PER_TOKEN if isinstance(content, str | bytes) else 0


def _image_tokens(payload: str | bytes) -> int:
    try:
        if isinstance(payload, str):
            start = payload.find(",", 0, 200) + 1
            payload = base64.b64decode(payload[start : start + HEADER_CHARS], validate=True)
        width, height = _dimensions(payload)
    except (ValueError, struct.error):
        return IMAGE_TOKENS
    tiles = math.ceil(width / TILE_PIXELS) * math.ceil(height / TILE_PIXELS)
    return min(max(LOW_DETAIL_TOKENS + TILE_TOKENS * tiles, width * height // PIXELS_PER_TOKEN), IMAGE_TOKENS)


def _dimensions(image: bytes) -> tuple[int, int]:
    if image.startswith(b"\x89PNG"):
        width, height = struct.unpack_from(">II", image, 16)
        return width, height
    at = 2
    while image.startswith(b"\xff\xd8"):  # JPEG: segments, of which the frame's header has the size
        marker, length, _, height, width = struct.unpack_from(">HHBHH", image, at)
        if marker in (0xFFC0, 0xFFC1, 0xFFC2):
            return width, height
        at += 2 + length
    raise ValueError("neither PNG nor JPEG")
