"""Stand-ins for Google Cloud Storage and Azure Blob Storage, which keep objects in memory.

They differ as the services do: in the headers for conditions and metadata, in the status of a
failed condition, in listings, and in that Azure takes no suffix range. Listings have tiny pages.
"""

import base64
import itertools
import re
import threading
from typing import NamedTuple
from urllib.parse import unquote

from support.loopback import Reply, Server, ranged

DATE = "Thu, 01 Jan 2026 00:00:00 GMT"
PAGE = 3


class Blob(NamedTuple):
    data: bytes
    generation: int
    metadata: dict

    @property
    def etag(self):
        return f'"0x{self.generation:X}"'


class Cloud(Server):
    """`location` and `options` lead to an empty folder in its only bucket."""

    def __init__(self):
        super().__init__()
        self.blobs, self._generations, self._lock = {}, itertools.count(100), threading.Lock()

    def respond(self, request):
        key = unquote(request.path.removeprefix("/bucket").lstrip("/"))
        with self._lock:
            blob = self.blobs.get(key)
            if not key:
                return self.on_bucket(request)
            if request.method == "PUT":
                return self.refusal(request.headers, blob) or self._put(key, request)
            if blob is None:
                return Reply(404)
            if request.method == "DELETE":
                del self.blobs[key]
                return Reply(204)
            return ranged(blob.data, request.headers["Range"], self.describe(blob) | blob.metadata)

    def describe(self, blob):
        return {"ETag": blob.etag, "Last-Modified": DATE}

    def _put(self, key, request):
        metadata = {n: text for n, text in request.headers.items() if n.startswith(self.metadata)}
        self.blobs[key] = Blob(request.body, next(self._generations), metadata)
        return Reply(200, self.describe(self.blobs[key]))

    def page(self, query, after):
        """Folders, objects, and the marker for the next page."""
        prefix = query.get("prefix", "")
        step = "[^/]*/?" if "delimiter" in query else ".*"
        found = (re.match(re.escape(prefix) + step, key) for key in self.blobs)
        names = sorted({match[0] for match in found if match and match[0] > after})
        page = names[:PAGE]
        objects = {name: self.blobs[name] for name in page if name in self.blobs}
        return [n for n in page if n not in objects], objects, page[-1] if names[PAGE:] else ""


class Google(Cloud):
    location, metadata = "gs://bucket/data.zarr", "x-goog-meta-"

    @property
    def options(self):
        return {"base_url": self.url, "bearer_token": "google-bearer-token"}

    def describe(self, blob):
        return super().describe(blob) | {"x-goog-generation": blob.generation}

    def refusal(self, headers, blob):
        wanted = headers["x-goog-if-generation-match"]
        return Reply(412) if wanted and int(wanted) != (blob.generation if blob else 0) else None

    def on_bucket(self, request):
        query = request.query
        folders, objects, marker = self.page(query, query.get("continuation-token", ""))
        items = [
            f"<Contents><Key>{name}</Key><Size>{len(blob.data)}</Size><ETag>{blob.etag}</ETag>"
            "<LastModified>2026-01-01T00:00:00Z</LastModified></Contents>"
            for name, blob in objects.items()
        ]
        items += [f"<CommonPrefixes><Prefix>{name}</Prefix></CommonPrefixes>" for name in folders]
        items += [f"<NextContinuationToken>{marker}</NextContinuationToken>"] * bool(marker)
        return Reply(200, {}, f"<ListBucketResult>{''.join(items)}</ListBucketResult>".encode())


class Azure(Cloud):
    location, metadata = "az://bucket/data.zarr", "x-ms-meta-"
    key = base64.b64encode(b"azure-account-key").decode()

    @property
    def options(self):
        return {"endpoint": self.url, "account_name": "account", "account_key": self.key}

    def __init__(self):
        super().__init__()
        self.blocks = {}  # Uncommitted ones, by blob and id.

    def respond(self, request):
        return Reply(400) if "=-" in request.headers.get("Range", "") else super().respond(request)

    def _put(self, key, request):
        if request.query.get("comp") == "block":
            self.blocks.setdefault(key, {})[request.query["blockid"]] = request.body
            return Reply(201)
        blocks = self.blocks.pop(key, {})  # Any commit discards every uploader's blocks.
        if request.query.get("comp") == "blocklist":
            ids = re.findall("<Uncommitted>(.*?)<", request.body.decode())
            if not blocks.keys() >= set(ids):
                return Reply(400, {}, b"<Error><Code>InvalidBlockList</Code></Error>")
            request = request._replace(body=b"".join(map(blocks.get, ids)))
        return super()._put(key, request)

    def refusal(self, headers, blob):
        if headers["If-None-Match"] and blob:
            return Reply(409)
        wanted = headers["If-Match"]
        return Reply(412) if wanted and wanted != (blob and blob.etag) else None

    def on_bucket(self, request):
        if request.query["comp"] == "batch":
            return self._delete_batch(request.body.decode())
        folders, objects, marker = self.page(request.query, request.query.get("marker", ""))
        items = [
            f"<Blob><Name>{name}</Name><Properties><Last-Modified>{DATE}</Last-Modified>"
            f"<Etag>{blob.etag[1:-1]}</Etag><Content-Length>{len(blob.data)}</Content-Length>"
            "<Content-Type>application/octet-stream</Content-Type></Properties></Blob>"
            for name, blob in objects.items()
        ]
        items += [f"<BlobPrefix><Name>{name}</Name></BlobPrefix>" for name in folders]
        body = f"<Blobs>{''.join(items)}</Blobs><NextMarker>{marker}</NextMarker>"
        return Reply(200, {}, f"<EnumerationResults>{body}</EnumerationResults>".encode())

    def _delete_batch(self, body):
        parts = []
        for n, key in enumerate(re.findall(r"DELETE /bucket/(\S+)", body)):
            status = "202 Accepted" if self.blobs.pop(unquote(key), None) else "404 Not Found"
            parts.append(
                f"--part\r\nContent-Type: application/http\r\nContent-ID: {n}\r\n\r\n"
                f"HTTP/1.1 {status}\r\nx-ms-version: 2023-11-03\r\n\r\n"
            )
        kind = {"Content-Type": "multipart/mixed; boundary=part"}
        return Reply(202, kind, f"{''.join(parts)}--part--\r\n".encode())
