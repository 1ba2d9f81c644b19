"""What a JPEG's header says of its size and orientation, far sooner than Pillow can tell."""

import struct
from contextlib import suppress
from typing import NamedTuple

ORIENTATION = 0x0112  # the EXIF tag
_BASELINE, _EXTENDED, _PROGRESSIVE, _SCAN, _METADATA = 0xC0, 0xC1, 0xC2, 0xDA, 0xE1
_EXIF = b"Exif\0\0"
_BYTE_ORDERS = {b"II*\0": "<", b"MM\0*": ">"}
_TEXT, _SHORT, _LONG = 2, 3, 4  # types of EXIF values


class Header(NamedTuple):
    height: int
    width: int
    height_at: int
    one_scan: bool  # its rows are stored once, from the top down
    metadata: list[bytes]  # EXIF and XMP
    ends: bool  # as a JPEG does; if not, it is cut off, or something else follows it

    def orientation(self) -> int | None:
        """EXIF's number for it. None if it is stored in any but the usual way."""
        exif = [each[len(_EXIF) :] for each in self.metadata if each.startswith(_EXIF)]
        with suppress(struct.error, KeyError):
            found = _orientations(exif[0]) if exif else []
            in_xmp = not found and any(b"tiff:Orientation" in each for each in self.metadata)
            if len(exif) < 2 and len(found) < 2 and not in_xmp:
                return found[0] if found else 1
        return None


def read_header(data: bytes) -> Header | None:
    """None unless it is an 8-bit JPEG of one or three channels."""
    if not data.startswith(b"\xff\xd8"):
        return None
    at, frame, metadata = 2, None, []
    with suppress(struct.error):
        while True:
            lead, marker, length, first = struct.unpack_from(">BBHB", data, at)
            if lead != 0xFF or marker == 0xFF:
                return None
            if marker == _SCAN:
                break
            if marker in (_BASELINE, _EXTENDED, _PROGRESSIVE):
                frame = marker, at + 5, *struct.unpack_from(">BHHB", data, at + 4)
            elif marker == _METADATA:
                metadata.append(data[at + 4 : at + 2 + length])
            at += 2 + length
        if frame:
            kind, height_at, bits, height, width, channels = frame
            if bits == 8 and height and width and channels in (1, 3):
                one_scan = kind != _PROGRESSIVE and first == channels
                ends = data.endswith(b"\xff\xd9")
                return Header(height, width, height_at, one_scan, metadata, ends)
    return None


def _orientations(exif: bytes) -> list[int]:
    """Those in its first directory. Raises if that is odd."""
    order = _BYTE_ORDERS[exif[:4]]
    (start,) = struct.unpack_from(f"{order}I", exif, 4)
    (entries,) = struct.unpack_from(f"{order}H", exif, start)
    found, intact = list[int](), True
    for at in range(start + 2, start + 2 + 12 * entries, 12):
        tag, kind, count, value = struct.unpack_from(f"{order}HHII", exif, at)
        if tag == ORIENTATION:
            if (kind, count) != (_SHORT, 1) or not intact:
                raise KeyError(tag)
            found += struct.unpack_from(f"{order}H", exif, at + 8)
        # Pillow reads no further than an entry that points outside the data.
        is_number = kind in (_SHORT, _LONG) and count == 1
        intact &= is_number or (kind == _TEXT and (count <= 4 or value + count <= len(exif)))
    return found
