"""manifest.json: what ran, and a SHA-256 inventory of what it left."""

from __future__ import annotations

import hashlib
import importlib.metadata
import platform
from pathlib import Path

from rollcall.spec import JobSpec, RunFolder, write_json

MANIFEST_VERSION = 1


def write_manifest(spec: JobSpec, folder: RunFolder) -> None:
    """Logs are left out, since the launcher still writes to them; so are checkpoints to resume from."""
    files = [folder.spec, folder.metrics, folder.result, *folder.samples.glob("*"), *folder.export.glob("*")]
    # Reversed, so that the copy that Python imports wins over one further down the path.
    packages = {package.name: package.version for package in reversed(list(importlib.metadata.distributions()))}
    write_json(
        folder.manifest,
        {
            "version": MANIFEST_VERSION,
            "id": spec.id,
            "python": platform.python_version(),
            "packages": {name: version for name, version in packages.items() if name},
            "files": {str(path.relative_to(folder.root)): _sha256(path) for path in files if path.is_file()},
        },
    )


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()
