import hashlib
import json
import platform
from http.server import BaseHTTPRequestHandler

import pytest
from support import TOKEN, serving

from rollfarm import Client


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def image(shared_farm):
    """The farm's default image, from a registry on loopback, to stand in for a public one."""
    with Client(shared_farm.url, token=TOKEN) as client, client.sandbox() as box:
        packed = box.exec("tar --sort=name --mtime=@0 -cf /root.tar bin etc lib* root sbin tmp usr var", cwd="/")
        assert packed.ok, packed
        layer = box.read("/root.tar")
    blobs = {}

    def describe(kind, data):
        digest = "sha256:" + hashlib.sha256(data).hexdigest()
        blobs[digest] = data
        return {"mediaType": f"application/vnd.oci.image.{kind}", "digest": digest, "size": len(data)}

    layers = [describe("layer.v1.tar", layer)]
    config = {
        "os": "linux",
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "rootfs": {"type": "layers", "diff_ids": [layers[0]["digest"]]},
    }
    manifest = {"schemaVersion": 2, "config": describe("config.v1+json", json.dumps(config).encode()), "layers": layers}
    top = describe("manifest.v1+json", json.dumps(manifest).encode())

    class Registry(BaseHTTPRequestHandler):
        def do_GET(self):
            digest = self.path.rpartition("/")[2] or top["digest"]
            self.send_response(200)
            self.send_header("Content-Type", top["mediaType"])
            self.send_header("Content-Length", str(len(blobs[digest])))
            self.end_headers()
            self.wfile.write(blobs[digest])

    with serving(Registry) as address:
        yield f"{address}/base@{top['digest']}"
