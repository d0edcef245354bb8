"""Detects truncated media files from their container's length fields. Decoders treat truncation as a normal end."""

import os
import struct
from collections.abc import Callable, Iterator
from typing import BinaryIO, TypeAlias

_LengthParser: TypeAlias = Callable[[bytes], int]
"""Returns a chunk's total length in bytes from its header, or 0 for an unknown chunk, such as a phone's trailer."""

_PROBE_BYTES = 1024
_HEADER_BYTES = 32
_TRAILING_ZEROS = bytes(64)
_MP4_BOX_TYPES = (b"ftyp", b"moov", b"moof", b"mdat", b"meta", b"wide")
_MP4_AUXILIARY_BOX_TYPES = (b"free", b"skip", b"uuid", b"styp", b"sidx")
_RIFF_HEADER_BYTES = 8
_RIFF_UNKNOWN_LENGTH = 0xFFFFFFFF  # Left by a writer whose output is a pipe.
_MATROSKA_MAGIC = b"\x1a\x45\xdf\xa3"
_MATROSKA_MAX_ID_BYTES = 4
_MATROSKA_MAX_LENGTH_BYTES = 8
_ASF_HEADER_GUID = bytes.fromhex("3026b2758e66cf11")  # The first half of each GUID.
_ASF_DATA_GUID = bytes.fromhex("3626b2758e66cf11")
_FLV_HEADER_BYTES = 13
_FLV_TAG_OVERHEAD_BYTES = 15
_FLV_TAG_TYPES = (8, 9, 18)  # Audio, video and script data.
_TS_SYNC_BYTES = b"\x47" * 5  # Of the first five packets.
_TS_LAYOUTS = ((0, 188), (4, 192))  # Sync byte offset and packet size, for MPEG-TS and for a camcorder's M2TS.


def is_truncated(file: BinaryIO) -> bool:
    """Return whether `file` is shorter than its container declares. A format without lengths (raw H.264) never is."""
    file_size = file.seek(0, os.SEEK_END)
    file.seek(0)
    prefix = file.read(_PROBE_BYTES)
    if is_mp4(file):
        return _has_truncated_chunk(file, 0, file_size, _parse_mp4_box_length)
    if prefix.startswith(b"RIFF"):
        return _has_truncated_chunk(file, 0, file_size, _parse_riff_chunk_length)
    if prefix.startswith(_MATROSKA_MAGIC):
        return _has_truncated_chunk(file, 0, file_size, _parse_matroska_element_length)
    if prefix.startswith(_ASF_HEADER_GUID):
        return _has_truncated_chunk(file, 0, file_size, _parse_asf_object_length)
    if prefix.startswith(b"FLV"):
        return _has_truncated_chunk(file, _FLV_HEADER_BYTES, file_size, _parse_flv_tag_length)
    for sync_offset, packet_size in _TS_LAYOUTS:
        if prefix[sync_offset::packet_size].startswith(_TS_SYNC_BYTES):
            return file_size % packet_size != 0
    return False


def is_mp4(file: BinaryIO) -> bool:
    """Return whether `file` is an ISO base media file: MP4, MOV, 3GP or HEIF."""
    file.seek(4)
    return file.read(4) in _MP4_BOX_TYPES


def has_trailing_zeros(file: BinaryIO) -> bool:
    """Return whether the media data of `file` ends in zeros, as after an incomplete download or a storage failure."""
    data_end = file_size = file.seek(0, os.SEEK_END)
    if is_mp4(file):  # The index may follow the media data.
        chunks = _iterate_chunks(file, 0, file_size, _parse_mp4_box_length)
        data_end = max((end for header, end in chunks if header[4:8] == b"mdat"), default=file_size)
    file.seek(max(data_end - len(_TRAILING_ZEROS), 0))
    return file.read(len(_TRAILING_ZEROS)) == _TRAILING_ZEROS


def _has_truncated_chunk(file: BinaryIO, offset: int, file_size: int, parse_length: _LengthParser) -> bool:
    return any(end > file_size for _, end in _iterate_chunks(file, offset, file_size, parse_length))


def _iterate_chunks(
    file: BinaryIO, offset: int, file_size: int, parse_length: _LengthParser
) -> Iterator[tuple[bytes, int]]:
    """Yield the header and the end offset of each chunk of `file`, from `offset` to the first unknown chunk."""
    while offset < file_size:
        file.seek(offset)
        header = file.read(_HEADER_BYTES).ljust(_HEADER_BYTES, b"\0")
        if not (length := parse_length(header)):
            return
        offset += length
        yield header, offset


def _parse_mp4_box_length(header: bytes) -> int:
    length, box_type, extended_length = struct.unpack_from(">I4sQ", header)
    if box_type not in _MP4_BOX_TYPES + _MP4_AUXILIARY_BOX_TYPES:
        return 0
    return extended_length if length == 1 else length


def _parse_riff_chunk_length(header: bytes) -> int:
    chunk_id, length = struct.unpack_from("<4sI", header)
    return _RIFF_HEADER_BYTES + length if chunk_id == b"RIFF" and length != _RIFF_UNKNOWN_LENGTH else 0


def _parse_asf_object_length(header: bytes) -> int:
    return int.from_bytes(header[16:24], "little") if header[:8] in (_ASF_HEADER_GUID, _ASF_DATA_GUID) else 0


def _parse_flv_tag_length(header: bytes) -> int:
    return _FLV_TAG_OVERHEAD_BYTES + int.from_bytes(header[1:4], "big") if header[0] in _FLV_TAG_TYPES else 0


def _parse_matroska_element_length(header: bytes) -> int:
    """For an element of unknown length, as in a live recording, count only `header`, so its children are parsed."""
    id_bytes = 9 - header[0].bit_length()  # The leading zeros of a variable-length integer encode its size.
    length_bytes = 9 - header[id_bytes].bit_length()
    if id_bytes > _MATROSKA_MAX_ID_BYTES or length_bytes > _MATROSKA_MAX_LENGTH_BYTES:
        return 0
    value_mask = (1 << 7 * length_bytes) - 1  # Also the value that means "unknown".
    length = int.from_bytes(header[id_bytes : id_bytes + length_bytes], "big") & value_mask
    return id_bytes + length_bytes + (0 if length == value_mask else length)
