"""A real container registry on loopback: Debian's docker-registry."""

import contextlib
import gzip
import hashlib
import json
import shutil
import socket
import subprocess
import time

import httpx
import pytest

OCI = "application/vnd.oci.image"
DOCKER = "application/vnd.docker"


def digest_of(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


class Registry:
    def __init__(self, host, client):
        self.host = host
        self.client = client

    def push(self, name, architecture="amd64", layers=(b"\0" * 1024,), config=None, oci=True):
        """Push `repository:tag` from tar layers, and return its descriptor, which holds its `digest`."""
        repository, _, tag = name.partition(":")
        rootfs = {"type": "layers", "diff_ids": [digest_of(layer) for layer in layers]}
        platform = {"architecture": architecture, "os": "linux"}
        settings = json.dumps(platform | {"config": config or {}, "rootfs": rootfs}).encode()
        manifest_type, config_type, layer_type = (
            (f"{OCI}.manifest.v1+json", f"{OCI}.config.v1+json", f"{OCI}.layer.v1.tar+gzip")
            if oci
            else (
                f"{DOCKER}.distribution.manifest.v2+json",
                f"{DOCKER}.container.image.v1+json",
                f"{DOCKER}.image.rootfs.diff.tar.gzip",
            )
        )
        manifest = {
            "mediaType": manifest_type,
            "config": self._blob(repository, settings, config_type),
            "layers": [self._blob(repository, gzip.compress(layer, 1, mtime=0), layer_type) for layer in layers],
        }
        return self._manifest(repository, tag, manifest) | {"platform": platform}

    def push_index(self, name, architectures):
        repository, _, tag = name.partition(":")
        images = [self.push(f"{repository}:{tag}-{architecture}", architecture) for architecture in architectures]
        return self._manifest(repository, tag, {"mediaType": f"{OCI}.index.v1+json", "manifests": images})

    def delete(self, repository, digest):
        self.client.delete(f"/v2/{repository}/manifests/{digest}").raise_for_status()

    def _blob(self, repository, content, media_type):
        location = self.client.post(f"/v2/{repository}/blobs/uploads/").raise_for_status().headers["location"]
        self.client.put(f"{location}&digest={digest_of(content)}", content=content).raise_for_status()
        return {"mediaType": media_type, "digest": digest_of(content), "size": len(content)}

    def _manifest(self, repository, tag, manifest):
        content, media_type = json.dumps({"schemaVersion": 2} | manifest).encode(), manifest["mediaType"]
        reply = self.client.put(
            f"/v2/{repository}/manifests/{tag}", content=content, headers={"Content-Type": media_type}
        )
        digest = reply.raise_for_status().headers["docker-content-digest"]
        return {"mediaType": media_type, "digest": digest, "size": len(content)}


@contextlib.contextmanager
def running_registry(folder, auth=None):
    """`auth` is that section of the registry's configuration."""
    if not shutil.which("docker-registry"):
        pytest.skip("needs docker-registry")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{probe.getsockname()[1]}"
    storage = {"filesystem": {"rootdirectory": str(folder / "storage")}, "delete": {"enabled": True}}
    settings = {"version": "0.1", "storage": storage, "http": {"addr": host}} | ({"auth": auth} if auth else {})
    (folder / "registry.yml").write_text(json.dumps(settings))
    client = httpx.Client(
        base_url=f"http://{host}", headers={"Authorization": "Bearer push"}, trust_env=False, timeout=60
    )
    command = ["docker-registry", "serve", folder / "registry.yml"]
    with (
        (folder / "registry.log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as process,
        client,
    ):
        try:
            _wait_until_up(client, process, folder / "registry.log")
            yield Registry(host, client)
        finally:
            process.kill()


def _wait_until_up(client, process, log):
    deadline = time.monotonic() + 120
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(httpx.TransportError):
            client.get("/v2/")
            return
        time.sleep(0.02)
    raise RuntimeError(f"docker-registry did not start:\n{log.read_text()}")


@pytest.fixture(scope="session")
def registry(tmp_path_factory):
    with running_registry(tmp_path_factory.mktemp("registry")) as started:
        yield started
