"""CRFsuite's model files. All numbers are little-endian, and 32 bits wide but for the weights.

    header      the magic, the file's size, the kind and version, three counts, and where the five chunks begin
    FEAT        for each feature: 0 for a state or 1 for a transition, its attribute or first label, label and weight
    CQDB        twice: the labels' names, and the attributes'
    LFRF, AFRF  the features of each label, and of each attribute

A CQDB is a constant hash table. Its header and the places of 256 tables are followed by records of a number and a name,
then by those tables, and last by each number's record. Places in it count from its own beginning.
"""

import struct
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from structeg.arrays import Array, starts_of
from structeg.errors import InputError
from structeg.io.files import PathLike
from structeg.io.state import Damaged, opening, require
from structeg.limits import MOST_LABELS

STATE, TRANSITION = 0, 1
FEATURE = np.dtype([("kind", "<u4"), ("source", "<u4"), ("label", "<u4"), ("weight", "<f8")])
_MAGIC = b"lCRF"
_HEADER = struct.Struct("<4sI4s9I")
_CHUNK = struct.Struct("<4sII")
_DATABASE = struct.Struct("<4s5I")
_RECORD = struct.Struct("<II")
_VERSION = 100
_BYTE_ORDER = 0x62445371
_TABLES = 256
_WORD = 2**32 - 1


class CRFsuiteModel(NamedTuple):
    labels: list[str]
    attributes: list[str]
    features: Array  # of `FEATURE`


def is_model(path: PathLike) -> bool:
    with open(path, "rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


def is_export(path: Path) -> bool:
    """Tell whether `encoded` made it. CRFsuite itself leaves the header's count of features at 0."""
    with suppress(InputError):
        return is_model(path) and encoded(read(path)) == path.read_bytes()
    return False


def read(path: PathLike) -> CRFsuiteModel:
    data = Path(path).read_bytes()
    with opening(path):
        try:
            return _decoded(data, path)
        except struct.error:
            raise Damaged("a part of it lies beyond its end") from None


def _decoded(data: bytes, path: PathLike) -> CRFsuiteModel:
    _, size, kind, version, _, label_count, attribute_count, *places = _HEADER.unpack_from(data)
    require(size == len(data), f"it has {len(data):,} bytes, and its header says {size:,}")
    require((kind, version) == (b"FOMC", _VERSION), "it is no linear chain of CRFsuite's format 1.0")
    labels = _names(data, places[1], label_count)
    if not 0 < len(labels) <= MOST_LABELS:
        raise InputError(f"{path} has {len(labels):,} labels, and a model needs 1 to {MOST_LABELS:,}")
    attributes = _names(data, places[2], attribute_count)
    name, size, count = _CHUNK.unpack_from(data, places[0])
    require(name == b"FEAT" and size == _CHUNK.size + count * FEATURE.itemsize, "its features are not where it says")
    features = np.frombuffer(data, FEATURE, count, places[0] + _CHUNK.size)
    sources = np.where(features["kind"] == STATE, attribute_count, label_count)
    exist = (features["kind"] <= TRANSITION) & (features["source"] < sources) & (features["label"] < label_count)
    require(exist.all(), "a feature names a label or an attribute that it lacks")
    require(np.isfinite(features["weight"]).all(), "its weights are not finite numbers")
    return CRFsuiteModel(labels, attributes, features)


def _names(data: bytes, begin: int, count: int) -> list[str]:
    name, _, _, byte_order, listed, links = _DATABASE.unpack_from(data, begin)
    require((name, byte_order, listed) == (b"CQDB", _BYTE_ORDER, count), "its names are not where it says")
    names = []
    for number, place in enumerate(np.frombuffer(data, "<u4", count, begin + links).tolist()):
        stored, size = _RECORD.unpack_from(data, begin + place)
        text = data[begin + place + _RECORD.size : begin + place + _RECORD.size + size]
        require(stored == number and text.find(0) == size - 1, "its names are out of order")
        names.append(text[:-1].decode(errors="surrogateescape"))
    require(len(set(names)) == count, "it has a name twice")
    return names


def encoded(model: CRFsuiteModel) -> bytes:
    features = model.features
    body = bytearray(_HEADER.size)
    places = []

    def add(chunk: bytes) -> None:
        places.append(len(body))
        body.extend(chunk + bytes(-len(chunk) % 4))

    add(_CHUNK.pack(b"FEAT", _CHUNK.size + features.nbytes, len(features)) + features.tobytes())
    add(_database(model.labels))
    add(_database(model.attributes))
    add(_references(b"LFRF", features, TRANSITION, len(model.labels) + 2, len(body)))
    add(_references(b"AFRF", features, STATE, len(model.attributes), len(body)))
    counts = len(features), len(model.labels), len(model.attributes)
    _HEADER.pack_into(body, 0, _MAGIC, len(body), b"FOMC", _VERSION, *counts, *places)
    return bytes(body)


def _references(name: bytes, features: Array, kind: int, count: int, begin: int) -> bytes:
    """Encode where each source's list of features lies in the file, and then the lists, each after its length."""
    numbers = np.flatnonzero(features["kind"] == kind)
    sources = features["source"][numbers]
    lengths = np.bincount(sources, minlength=count)
    lists = np.insert(numbers[np.argsort(sources, kind="stable")], starts_of(lengths)[:-1], lengths)
    places = begin + _CHUNK.size + 4 * (count + starts_of(lengths + 1)[:-1])
    words = np.concatenate([places, lists]).astype("<u4")
    return _CHUNK.pack(name, _CHUNK.size + words.nbytes, count) + words.tobytes()


def _database(names: Sequence[str]) -> bytes:
    body = bytearray(_DATABASE.size + _TABLES * _RECORD.size)
    links = []
    tables: list[list[tuple[int, int]]] = [[] for _ in range(_TABLES)]
    for number, name in enumerate(names):
        key = _key(name)
        code = _hash(key)
        tables[code % _TABLES].append((code, len(body)))
        links.append(len(body))
        body += _RECORD.pack(number, len(key)) + key
    for number, entries in enumerate(tables):
        buckets = [(0, 0)] * (2 * len(entries))
        for code, place in entries:
            bucket = code // _TABLES % len(buckets)
            while buckets[bucket][1]:
                bucket = (bucket + 1) % len(buckets)
            buckets[bucket] = code, place
        _RECORD.pack_into(body, _DATABASE.size + number * _RECORD.size, len(body) if entries else 0, len(buckets))
        body += np.array(buckets, "<u4").tobytes()
    _DATABASE.pack_into(
        body, 0, b"CQDB", len(body) + 4 * len(links), 0, _BYTE_ORDER, len(links), len(body) * bool(links)
    )
    return bytes(body) + np.array(links, "<u4").tobytes()


def _key(name: str) -> bytes:
    with suppress(UnicodeEncodeError):
        if "\0" not in name:
            return name.encode(errors="surrogateescape") + b"\0"
    raise InputError(f"CRFsuite cannot hold the name {name!r:.60}")


def _hash(key: bytes) -> int:
    """Hash a key that is not empty as CRFsuite does: by Bob Jenkins's lookup3, little-endian and with the seed 0."""

    def rotated(word: int, bits: int) -> int:
        return (word << bits | word >> 32 - bits) & _WORD

    a = b = c = 0xDEADBEEF + len(key) & _WORD
    for number, block in enumerate(struct.iter_unpack("<3I", key + bytes(-len(key) % 12))):
        if number:
            for bits in (4, 6, 8, 16, 19, 4):  # After each step, the three words trade their roles.
                a, b, c = b, c + b & _WORD, (a - c & _WORD) ^ rotated(c, bits)
        a, b, c = a + block[0] & _WORD, b + block[1] & _WORD, c + block[2] & _WORD
    for bits in (14, 11, 25, 16, 4, 14, 24):
        a, b, c = b, (c ^ b) - rotated(b, bits) & _WORD, a
    return b
