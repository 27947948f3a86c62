"""The stand-in Hub's large files, by both of the client's protocols: Git LFS, whole or in parts, and Xet."""

import hashlib
import io
import json
import struct

import pyarrow as pa

PART_BYTES = 100_000
XET_RECORD = struct.Struct("<32sIIII")
HAS_PROOFS, HAS_CHECKSUM = 1 << 31, 1 << 30


def ungrouped(grouped):
    """Xet may store every fourth byte together, which compresses floats better."""
    plain, source = bytearray(len(grouped)), io.BytesIO(grouped)
    for offset in range(4):
        plain[offset::4] = source.read(len(plain[offset::4]))
    return bytes(plain)


def chunks_of(xorb):
    source, chunks = io.BytesIO(xorb), []
    while (header := source.read(8)) and not header.startswith(b"XETBLOB"):
        stored, scheme = source.read(int.from_bytes(header[1:4], "little")), header[4]
        plain = pa.decompress(stored, int.from_bytes(header[5:], "little"), "lz4", asbytes=True) if scheme else stored
        chunks.append(ungrouped(plain) if scheme == 2 else plain)
    return chunks


class Storage:
    def __init__(self):
        self.objects, self.parts, self.xorbs = {}, {}, {}

    def keep(self, content):
        """Under the hash of what arrived, so that a commit cannot point to a file that was damaged on the way."""
        self.objects[hashlib.sha256(content).hexdigest()] = content

    def lfs_batch(self, objects, url):
        for wanted in objects:
            if wanted["oid"] not in self.objects:
                place, count = f"{url}/lfs/{wanted['oid']}", -(-wanted["size"] // PART_BYTES)
                parts = {str(number): f"{place}/{number}" for number in range(1, count + 1)}
                header = parts | {"chunk_size": str(PART_BYTES)} if count > 1 else {}
                wanted["actions"] = {"upload": {"href": place, "header": header}, "verify": {"href": f"{url}/verify"}}
        return {"objects": objects}

    def register_files(self, shard):
        """A Xet shard lists each file as ranges of the chunks in xorbs."""
        records = XET_RECORD.iter_unpack(shard[48 : len(shard) // 48 * 48])
        while (file := next(records))[0] != b"\xff" * 32:
            _, flags, count, _, _ = file
            terms = [next(records) for _ in range(count)]
            for _ in range(count * bool(flags & HAS_PROOFS) + bool(flags & HAS_CHECKSUM)):
                next(records)
            names = ["".join(f"{word:016x}" for word in struct.unpack("<4Q", term[0])) for term in terms]
            self.keep(b"".join(c for n, t in zip(names, terms, strict=True) for c in self.xorbs[n][t[3] : t[4]]))

    def handle(self, method, path, body):
        """The status, the reply and its headers."""
        match method, path.split("/"):
            case "PUT", ["lfs", _]:
                self.keep(body)
            case "PUT", ["lfs", oid, number]:
                self.parts[oid, int(number)] = body
                return 200, b"", {"ETag": number}
            case "POST", ["lfs", oid]:
                self.keep(b"".join(self.parts[oid, part["partNumber"]] for part in json.loads(body)["parts"]))
            case "POST", ["verify"]:
                return 200 if json.loads(body)["oid"] in self.objects else 404, {}, {}
            case "POST", ["v1", "xorbs", _, name]:
                self.xorbs[name] = chunks_of(body)
                return 200, {"was_inserted": True}, {}
            case "POST", ["v1", "shards"] | ["shards"]:
                self.register_files(body)
                return 200, {"result": 1}, {}
            case _:
                return 404, {}, {}
        return 200, {}, {}
