"""Reads git's objects, loose or packed (gitformat-pack). Each is checked against its id before it is used."""

import hashlib
import os
import re
import stat
import zlib
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from sandbox.common import files
from sandbox.git.gitindex import varint

MAX_OBJECT = 1 << 24  # bytes; a tree of 300,000 entries fits
MAX_WORK = 1 << 29  # bytes that one store inflates or copies, after which it finds nothing more
MAX_PACKS = 200  # git repacks at 50
MAX_STORES = 16  # the repository's own, and its alternates
_STEP = 256  # the work charged for one step in Python, so that many tiny steps are bounded too
_CACHED = 1 << 25  # bytes of delta bases
_KINDS = {1: "commit", 2: "tree", 3: "blob", 4: "tag"}
_OFFSET_DELTA, _ID_DELTA = 6, 7
_IDS_START = 8 + 256 * 4  # in a pack's index, after the header and the fan-out table
_DAMAGE = (OSError, ValueError, LookupError, OverflowError, zlib.error)


class Object(NamedTuple):
    kind: str
    data: bytes


class _Pack(NamedTuple):
    index_fd: int
    path: str
    fan_out: bytes


def object_id(kind: str, data: bytes, id_size: int) -> bytes:
    digest = hashlib.sha256 if id_size == 32 else hashlib.sha1
    return digest(b"%b %d\0%b" % (kind.encode(), len(data), data)).digest()


class Store:
    """The objects in the folder `objects` and its alternates. It holds descriptors: use it with `with`."""

    def __init__(self, objects: str, id_size: int) -> None:
        self._id_size, self._work = id_size, 0
        self._descriptors: dict[str, int] = {}
        self._bases: dict[tuple[int, int], Object] = {}
        self._cached = 0
        self._folders = [objects]
        for folder in self._folders:
            for line in (files.read(f"{folder}/info/alternates") or b"").splitlines()[:MAX_STORES]:
                other = files.real(os.path.join(folder, os.fsdecode(line)))
                if line[:1] != b"#" and other not in self._folders and len(self._folders) < MAX_STORES:
                    self._folders.append(other)
        self._packs = list(islice(self._find_packs(), MAX_PACKS))

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, *error: object) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    @property
    def exhausted(self) -> bool:
        return self._work > MAX_WORK

    def spend(self, work: int) -> None:
        """Counts work against MAX_WORK. Raises ValueError beyond it."""
        self._work += _STEP + work
        if self.exhausted:
            raise ValueError("too much work")

    def has(self, name: bytes) -> bool:
        """Whether something is stored under that id. Its content is not checked."""
        return any(map(os.path.exists, self._loose_paths(name))) or any(self._places(name))

    def read(self, name: bytes) -> Object | None:
        """None if it is missing, damaged, forged or beyond the limits."""
        try:
            found = next((self._unpack(*place) for place in self._places(name)), None) or self._loose(name)
        except _DAMAGE:
            return None
        return found if found and object_id(*found, self._id_size) == name else None

    def _open(self, path: str) -> int:
        if path not in self._descriptors:
            if not stat.S_ISREG(os.stat(path).st_mode):  # merely opening a device can act on it
                raise ValueError("not a regular file")
            self._descriptors[path] = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        return self._descriptors[path]

    def _find_packs(self) -> Iterator[_Pack]:
        for folder in self._folders:
            indexes = (entry.path for entry in files.listing(f"{folder}/pack") if entry.name.endswith(".idx"))
            for path in islice(indexes, MAX_PACKS):
                try:
                    head = os.pread(index := self._open(path), _IDS_START, 0)
                except _DAMAGE:
                    continue  # Git may be repacking. A pack that cannot be read holds nothing.
                yield _Pack(index, path.removesuffix("idx") + "pack", bytes(4) + head[8:])

    def _loose_paths(self, name: bytes) -> list[str]:
        return [f"{folder}/{name[:1].hex()}/{name[1:].hex()}" for folder in self._folders]

    def _loose(self, name: bytes) -> Object | None:
        for path in self._loose_paths(name):
            self.spend(_STEP)
            if stored := files.read(path, MAX_OBJECT):
                self.spend(len(stored))
                header, _, data = zlib.decompressobj().decompress(stored, MAX_OBJECT).partition(b"\0")
                self.spend(len(header) + len(data))
                return Object(header.partition(b" ")[0].decode("ascii"), data)
        return None

    def _places(self, name: bytes) -> Iterator[tuple[_Pack, int]]:
        for pack in self._packs:
            try:
                if (offset := self._offset(pack, name)) is not None:
                    yield pack, offset
            except _DAMAGE:
                continue  # Another pack may have it.

    def _offset(self, pack: _Pack, name: bytes) -> int | None:
        """A binary search of the index. It is never mapped: a command could then kill us by truncating it."""
        size, index = self._id_size, pack.index_fd
        low, high, count = (
            int.from_bytes(pack.fan_out[4 * n : 4 * n + 4]) for n in (name[0], name[0] + 1, 256)
        )
        while low < high:
            self.spend(0)
            middle = (low + high) // 2
            found = os.pread(index, size, _IDS_START + middle * size)
            if found == name:
                offsets = _IDS_START + count * (size + 4)
                offset = int.from_bytes(os.pread(index, 4, offsets + 4 * middle))
                if offset >> 31:
                    return int.from_bytes(os.pread(index, 8, offsets + 4 * count + 8 * (offset & 0x7FFFFFFF)))
                return offset
            low, high = (middle + 1, high) if found < name else (low, middle)
        return None

    def _unpack(self, pack: _Pack, offset: int) -> Object:
        descriptor = self._open(pack.path)
        deltas: dict[int, bytes] = {}  # by offset, from the object down to its base
        while not (found := self._bases.get((descriptor, offset))):
            if offset in deltas or sum(map(len, deltas.values())) > MAX_OBJECT or len(deltas) > 4095:
                raise ValueError("a chain of deltas is a loop, or too long")
            head = os.pread(descriptor, 64, offset)
            kind, at = head[0] >> 4 & 7, varint(head, 0)[1]  # the size is left to the hash to check
            if kind == _OFFSET_DELTA:
                distance, at = varint(head, at)
                base = offset - distance
            elif kind == _ID_DELTA:
                base, at = self._offset(pack, head[at : at + self._id_size]) or -1, at + self._id_size
            else:
                found = self._keep(descriptor, offset, _KINDS[kind], self._inflate(descriptor, offset + at))
                break
            self.spend(8 * len(deltas))
            deltas[offset], offset = self._inflate(descriptor, offset + at), base
        for offset, delta in reversed(deltas.items()):
            found = self._keep(descriptor, offset, found.kind, self._patch(found.data, delta))
        return found

    def _keep(self, descriptor: int, offset: int, kind: str, data: bytes) -> Object:
        self._cached += len(data) + _STEP
        if self._cached > _CACHED:
            self._bases, self._cached = {}, len(data)
        return self._bases.setdefault((descriptor, offset), Object(kind, data))

    def _inflate(self, descriptor: int, offset: int) -> bytes:
        stream, data = zlib.decompressobj(), bytearray()
        while not stream.eof:
            chunk = os.pread(descriptor, 2048, offset)
            part = stream.decompress(chunk)
            self.spend(len(chunk) + len(part))
            data += part
            offset += len(chunk)
            if not chunk or len(data) > MAX_OBJECT:
                raise ValueError("an object is cut short, or too large")
        return bytes(data)

    def _patch(self, base: bytes, delta: bytes) -> bytes:
        at, data = varint(delta, varint(delta, 0)[1])[1], bytearray()  # after two sizes
        while at < len(delta):
            code, at = delta[at], at + 1
            if code < 0x80:
                part, at = delta[at : at + code], at + code
            else:
                fields = 0  # four bytes of offset, then three of length; the code says which are present
                for bit in range(7):
                    if code >> bit & 1:
                        fields, at = fields | delta[at] << 8 * bit, at + 1
                start = fields & 0xFFFFFFFF
                part = base[start : start + (fields >> 32 or 0x10000)]
            self.spend(len(part))
            data += part
            if len(data) > MAX_OBJECT:
                raise ValueError("an object is too large")
        return bytes(data)

    def links(self, name: bytes) -> tuple[bytes | None, list[bytes]]:
        """A commit's tree and parents, or no tree and what a tag points to."""
        found, an_id = self.read(name), b"[0-9a-f]{%d}" % (2 * self._id_size)
        # Git reads these lines only here and in this order. One elsewhere is no link, whatever it says.
        heads = {"commit": rb"tree %b\n(?:parent %b\n){,99}" % (an_id, an_id), "tag": rb"object %b\n" % an_id}
        if not (found and found.kind in heads and (head := re.match(heads[found.kind], found.data))):
            return None, []
        ids = [bytes.fromhex(word.decode()) for word in head[0].split()[1::2]]
        return (ids[0], ids[1:]) if found.kind == "commit" else (None, ids)

    def entry(self, tree: bytes, name: bytes) -> tuple[int, bytes] | None:
        """The mode and id of one entry of a tree."""
        found = self.read(tree)
        if not found or found.kind != "tree" or (last := found.data.rfind(b" %b\0" % name)) < 0:
            return None
        try:
            self.spend(2 * last)
        except ValueError:
            return None
        # It must be parsed, as the same bytes could lie within another name or an id.
        entries = _tree_entries(found.data[: last + len(name) + 2 + self._id_size], self._id_size)
        return next((entry for its_name, entry in entries if its_name == name), None)

    def entries(self, tree: bytes) -> dict[bytes, tuple[int, bytes]]:
        """The mode and id of each entry of a tree, by name."""
        found = self.read(tree)
        return dict(_tree_entries(found.data, self._id_size)) if found and found.kind == "tree" else {}


def _tree_entries(data: bytes, id_size: int) -> Iterator[tuple[bytes, tuple[int, bytes]]]:
    at = 0
    try:
        while (end := data.index(0, at) + 1) + id_size <= len(data):
            mode, _, name = data[at : end - 1].partition(b" ")
            at = end + id_size
            yield name, (int(mode, 8), data[end:at])
    except ValueError:
        return  # This is the end, or the tree is damaged from here on.
