"""Looks images up as an anonymous client does, or with the user's login, following the OCI distribution protocol."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from typing import Any
from urllib.parse import urlencode

from rollcall.registry import http
from rollcall.registry.answer import FOUND, MISSING, PRIVATE, RATE_LIMITED, UNREACHABLE, Answer
from rollcall.registry.lock import Pin
from rollcall.registry.logins import basic_login
from rollcall.registry.reference import DIGEST, DOCKER_HUB, ImageRef

_AT_ONCE = 16
_ACCEPT = ", ".join(
    f"application/vnd.{name}+json"
    for name in (
        "oci.image.index.v1",
        "docker.distribution.manifest.list.v2",
        "oci.image.manifest.v1",
        "docker.distribution.manifest.v2",
    )
)
_ARCHITECTURES = {"amd64": "x86_64", "arm64": "aarch64"}
# The built-in registries give out tokens and blobs from these hosts of their own.
_OWN_HOSTS = {
    DOCKER_HUB: ("*.docker.io", "*.docker.com"),
    "nvcr.io": ("*.nvcr.io", "authn.nvidia.com"),
    "ghcr.io": ("pkg-containers.githubusercontent.com",),
    "quay.io": ("*.quay.io",),
}
# Registries keep blobs in object stores. An image's config is fetched from one without a token, and checked by digest.
_OBJECT_STORES = (
    *("s3.amazonaws.com", "*.s3.amazonaws.com", "s3[.-]*.amazonaws.com", "*.s3[.-]*.amazonaws.com"),
    *("*.cloudfront.net", "*.r2.cloudflarestorage.com", "storage.googleapis.com", "*.blob.core.windows.net"),
)


class _RefusedError(Exception):
    """The registry refused a request. The argument is the Answer's status."""


def look_up_all(
    images: Iterable[ImageRef], registries: Collection[str], pins: Mapping[str, Pin], log_in: bool = False
) -> dict[str, Answer]:
    """Returns answers by reference. A pinned image is asked for only by digest, which Docker Hub does not count."""
    distinct = list(dict.fromkeys(images))
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        answers = pool.map(lambda image: _Lookup(image, registries, log_in).answer(pins.get(str(image))), distinct)
        return dict(zip(map(str, distinct), answers, strict=True))


class _Lookup:
    def __init__(self, image: ImageRef, registries: Collection[str], log_in: bool) -> None:
        self.image = image
        self.registries = registries
        self.headers = {"Accept": _ACCEPT}
        self.login = basic_login(image.registry) if log_in else None

    def answer(self, pin: Pin | None) -> Answer:
        try:
            if pin is None:
                return self.resolve()
            self.get(f"manifests/{pin.digest}", "HEAD")
            return Answer(FOUND, pin)
        except _RefusedError as error:
            return Answer(error.args[0])
        except http.ForbiddenHostError as error:
            return Answer(UNREACHABLE, detail=f"it points to {error.host}, which is not in the policy's `registries`")
        except http.UnreachableError as error:
            return Answer(UNREACHABLE, detail=str(error))
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):  # such as a proxy's login page
            return Answer(UNREACHABLE, detail="its answer is not a registry's")

    def resolve(self) -> Answer:
        body = self.get(f"manifests/{self.image.digest or self.image.tag}")
        digest = _digest_of(body)
        if self.image.digest not in (None, digest):
            raise http.UnreachableError("the manifest that it sent has another digest")
        manifest = json.loads(body)
        if "manifests" in manifest:
            return Answer(
                FOUND, Pin(digest, _architectures(item.get("platform", {}) for item in manifest["manifests"]))
            )
        if not re.fullmatch(DIGEST, config := manifest["config"]["digest"]):
            raise ValueError(config)
        try:
            blob = self.get(f"blobs/{config}", also=_OBJECT_STORES)
        except http.ForbiddenHostError as error:
            return Answer(FOUND, Pin(digest, ()), f"they are kept at {error.host}, which the policy does not list")
        if _digest_of(blob) != config:
            raise http.UnreachableError("the image's config that it sent has another digest")
        return Answer(FOUND, Pin(digest, _architectures([json.loads(blob)])))

    def get(self, path: str, method: str = "GET", also: Iterable[str] = ()) -> bytes:
        """Requests a path of the image's repository.

        `also` has patterns of further hosts to which a redirect may lead.
        """

        def allowed(host: str) -> bool:
            return self.allowed(host) or any(fnmatchcase(host, pattern) for pattern in also)

        scheme = "http" if http.is_loopback(self.image.registry) else "https"
        url = f"{scheme}://{self.image.registry}/v2/{self.image.repository}/{path}"
        reply = http.request(method, url, self.headers, allowed)
        if reply.status == 401 and "Authorization" not in self.headers:
            self.headers["Authorization"] = self.authorization(reply.headers.get("www-authenticate", ""))
            reply = http.request(method, url, self.headers, allowed)
        return _body(reply)

    def authorization(self, challenge: str) -> str:
        pairs = re.findall(r'(\w+)=(?:"([^"]*)"|([^\s,]*))', challenge)
        parameters = {name.lower(): quoted or bare for name, quoted, bare in pairs}
        if "bearer" not in challenge.lower().split() or "realm" not in parameters:
            if self.login:
                return self.login
            raise _RefusedError(PRIVATE)  # it wants a password
        parameters.setdefault("scope", f"repository:{self.image.repository}:pull")
        query = urlencode({name: parameters[name] for name in ("service", "scope") if name in parameters})
        realm = parameters["realm"]
        is_safe = realm.startswith("https:") or http.is_loopback(self.image.registry)
        headers = {"Authorization": self.login} if self.login and is_safe else {}
        reply = http.request("GET", f"{realm}{'&' if '?' in realm else '?'}{query}", headers, self.allowed)
        granted = json.loads(_body(reply))
        return f"Bearer {granted.get('token') or granted['access_token']}"

    def allowed(self, host: str) -> bool:
        own = _OWN_HOSTS.get(self.image.registry, ())
        return host in self.registries or any(fnmatchcase(host, pattern) for pattern in own)


def _digest_of(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def _body(reply: http.Reply) -> bytes:
    if reply.status == 200:
        return reply.body
    # A firewall's 403 is a web page; a registry's is JSON, or empty.
    if reply.status != 401 and reply.status != 429 and "html" in reply.headers.get("content-type", ""):
        raise http.UnreachableError(f"a web page answered in its place, with HTTP {reply.status}")
    if status := {401: PRIVATE, 403: PRIVATE, 404: MISSING, 429: RATE_LIMITED}.get(reply.status):
        raise _RefusedError(status)
    raise http.UnreachableError(f"HTTP {reply.status}")


def _architectures(platforms: Iterable[Mapping[str, Any]]) -> tuple[str, ...]:
    names = set()
    for platform in platforms:
        name, system = platform.get("architecture", "unknown"), platform.get("os", "linux")
        if name != "unknown":  # an attestation
            names.add(_ARCHITECTURES.get(name, name) if system == "linux" else f"{system}/{name}")
    return tuple(sorted(names))
