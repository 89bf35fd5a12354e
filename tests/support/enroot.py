"""A stand-in for `enroot import` and `enroot start`, for machines without enroot.

It really pulls from a registry, builds a squashfs and runs a command in it, and it refuses what enroot refuses. Like
enroot 3, it reads only references of the form REGISTRY#REPOSITORY:TAG. It has no GPUs.
"""

import argparse
import hashlib
import io
import json
import os
import re
import shlex
import subprocess
import sys
import tarfile
import tempfile
import urllib.error
import urllib.request
from pathlib import Path

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_MEDIA_TYPES = (
    "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, "
    "application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json"
)


def refuse(message):
    sys.exit(f"[ERROR] {message}")


def is_set(name, default=""):
    return not re.fullmatch(r"|no?|N[oO]?|[fF](alse)?|FALSE", os.environ.get(name, default))


def import_image(args):
    match = re.fullmatch(r"docker://([^#/@]+)#([a-z0-9/._-]+):([A-Za-z0-9._:-]+)", args.uri)
    if not match:
        refuse(f"Invalid image reference: {args.uri}")
    registry, repository, tag = match.groups()
    if args.arch not in _ARCHITECTURES:
        refuse(f"Unsupported architecture: {args.arch}")
    if Path(args.output).exists():
        refuse(f"File already exists: {args.output}")
    if not (registry.startswith("127.0.0.1:") and is_set("ENROOT_ALLOW_HTTP")):
        refuse("The stand-in pulls only from loopback, with ENROOT_ALLOW_HTTP")

    def get(kind, name, accept=_MEDIA_TYPES):
        url = f"http://{registry}/v2/{repository}/{kind}/{name}"
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            content = opener.open(urllib.request.Request(url, headers={"Accept": accept})).read()
        except urllib.error.URLError as error:
            refuse(f"URL {url} returned error: {error}")
        if name.startswith("sha256:") and name != f"sha256:{hashlib.sha256(content).hexdigest()}":
            refuse(f"Checksum mismatch: {name}")
        return content

    get("manifests", tag, "*/*")  # enroot first asks like this, so an open docker-registry hides OCI images from it
    manifest = json.loads(get("manifests", tag))
    for variant in manifest.get("manifests", ()):
        if variant["platform"]["architecture"] == _ARCHITECTURES[args.arch]:
            manifest = json.loads(get("manifests", variant["digest"]))
    if "layers" not in manifest:
        refuse("Could not parse digest information")
    with tempfile.TemporaryDirectory(dir=os.environ.get("ENROOT_TEMP_PATH")) as root:  # nothing is mounted in it
        for layer in manifest["layers"]:
            with tarfile.open(fileobj=io.BytesIO(get("blobs", layer["digest"]))) as archive:
                archive.extractall(root, filter="tar")
        configure(Path(root), json.loads(get("blobs", manifest["config"]["digest"])).get("config") or {})
        subprocess.run(["mksquashfs", root, args.output, "-all-root", "-quiet", "-no-progress"], check=True)


def configure(root, config):
    (root / "etc").mkdir(exist_ok=True)
    (root / "etc/environment").write_text("".join(f"{line}\n" for line in config.get("Env") or ()))
    (root / "etc/rc").write_text(f'exec {shlex.join(config.get("Entrypoint") or ())} "$@"\n')


def start(args):
    if subprocess.run(["unsquashfs", "-s", args.image], capture_output=True).returncode:
        refuse(f"Invalid argument: {args.image}")
    for pattern, words in ((r"\S+", args.mount), (r"[A-Za-z_]\w*(=.*)?", args.env)):
        for word in words:
            if not re.fullmatch(pattern, word):
                refuse(f"Invalid argument: {word}")
    os.closerange(3, 1024)  # as enroot does, so --rc cannot be a process substitution
    script = Path(args.rc).read_text() if args.rc else None
    root = unpack(args.image)
    (root / "etc/passwd").write_text("root:x:0:0:root:/root:/bin/sh\n")  # as enroot's shadow hook does
    environment = environment_of(root, args.env)
    script = script or (root / "etc/rc").read_text()
    for name in ("proc", "sys", "dev"):
        bind(root, f"/{name}", f"/{name}", "x-create=dir,rbind")
    (root / "tmp").mkdir(exist_ok=True)
    mount("-t", "tmpfs", "none", root / "tmp")
    for entry in args.mount:
        source, *rest = entry.split(":")
        bind(root, source, rest[0] if rest else source, rest[-1] if len(rest) > 1 else "x-create=auto,rbind")
    if not args.rw:
        mount("-o", "remount,ro", root)
    os.chroot(root)
    os.chdir("/")
    login = ["-l"] if is_set("ENROOT_LOGIN_SHELL", "true") else []
    os.execve("/bin/sh", ["sh", *login, "-c", script, "/etc/rc", *args.command], environment)


def unpack(image):
    """Into a tmpfs of a new mount namespace. It goes when the last process does, so no tree is ever removed."""
    os.unshare(os.CLONE_NEWNS)
    mount("--make-rprivate", "/")
    root = Path("/run/enroot-root")
    root.mkdir(exist_ok=True)
    mount("-t", "tmpfs", "none", root)
    subprocess.run(["unsquashfs", "-quiet", "-no-progress", "-force", "-dest", root, image], check=True)
    return root


def environment_of(root, words):
    lines = (root / "etc/environment").read_text().splitlines()
    lines += [word if "=" in word else f"{word}={os.environ.get(word, '')}" for word in words]
    pairs = (line.split("=", 1) for line in "\n".join(lines).splitlines() if re.match(r"(?!ENROOT_)\w+=", line))
    return {name: re.sub(r"""^["'](.*)["']\s*$""", r"\1", value) for name, value in pairs}


def bind(root, source, target, options):
    options, place = options.split(","), root / target.lstrip("/")
    if not Path(source).exists():
        sys.exit(f"enroot-mount: failed to mount: {source} at {place}: No such file or directory")
    if not place.exists() and any(option.startswith("x-create") for option in options):
        place.parent.mkdir(parents=True, exist_ok=True)
        place.mkdir() if Path(source).is_dir() else place.touch()
    mount("--rbind", source, place)
    if "ro" in options:
        mount("-o", "remount,bind,ro", place)


def mount(*arguments):
    subprocess.run(["mount", "--no-mtab", *arguments], check=True)


def main():
    if "rollcall.guest=1" not in Path("/proc/cmdline").read_text().split():
        refuse("The stand-in mounts filesystems, so it runs only inside the tests' qemu guest")
    parser = argparse.ArgumentParser(prog="enroot", allow_abbrev=False)
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("import")
    command.add_argument("-a", "--arch", default=os.uname().machine)
    command.add_argument("-o", "--output", required=True)
    command.add_argument("uri")
    command.set_defaults(action=import_image)
    command = commands.add_parser("start")
    command.add_argument("-w", "--rw", action="store_true")
    command.add_argument("--rc")
    command.add_argument("-m", "--mount", action="append", default=[])
    command.add_argument("-e", "--env", action="append", default=[])
    command.add_argument("image")
    command.add_argument("command", nargs=argparse.REMAINDER)
    command.set_defaults(action=start)
    args = parser.parse_args()
    args.action(args)


if __name__ == "__main__":
    main()
