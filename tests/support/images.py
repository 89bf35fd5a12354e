"""A small container image that borrows the host's Python through mounts, and an overlay with one package for it."""

import hashlib
import io
import sys
import tarfile
import zipfile
from pathlib import Path

IMAGE_CONFIG = {
    "Env": ["PATH=/image/bin:/usr/bin:/bin", "PYTHONPATH=/image/lib", "FROM_THE_IMAGE=yes"],
    "Entrypoint": ["false"],  # as with vLLM's image, a command that is appended to the entrypoint is lost
}


def host_mounts():
    python = Path(sys.executable)
    folders = {"/usr", sys.prefix, sys.base_prefix, str(python.resolve().parents[1])}
    if python.is_symlink() and python.readlink().is_absolute():
        folders.add(str(python.readlink().parents[1]))
    return [f"{folder}:{folder}:ro" for folder in sorted(folders) if not folder.startswith("/usr/")]


def image_layer():
    files = {
        "image/bin/python3": f'#!/bin/sh\nexec {sys.executable} "$@"\n'.encode(),
        "etc/profile": b"PATH=/nowhere\n",  # as in Debian's images, a login shell resets PATH
    }
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(content), 0o755
            archive.addfile(member, io.BytesIO(content))
        for name in ("bin", "sbin", "lib", "lib64"):
            member = tarfile.TarInfo(name)
            member.type, member.linkname = tarfile.SYMTYPE, f"usr/{name}"
            archive.addfile(member)
    return buffer.getvalue()


def overlay_wheel(folder):
    """Writes the wheel of the package `from_overlay`, and gives the lock that pins it."""
    folder.mkdir(exist_ok=True)
    wheel, about = folder / "from_overlay-1.0-py3-none-any.whl", "from_overlay-1.0.dist-info"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("from_overlay.py", "def letters(text):\n    return sum('a' <= c <= 'z' for c in text) / 8\n")
        archive.writestr(f"{about}/METADATA", "Metadata-Version: 2.1\nName: from-overlay\nVersion: 1.0\n")
        archive.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{about}/RECORD", "")
    return f"from-overlay==1.0 --hash=sha256:{hashlib.sha256(wheel.read_bytes()).hexdigest()}\n"
