"""Check run or report folders against their manifests, and name each changed, missing or added file."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

from rollcall.evidence.bundles.bundle import Audit, verify
from rollcall.spec import JobSpec, RunFolder, UserError
from rollcall.wording import printable


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="a run's or a report's folder")
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true", help="print the findings as JSON")
    output.add_argument("--unpack", type=Path, metavar="DIR", help="then write a project that submits the job again")
    parser.set_defaults(refuse=parser.error)


def run(args: argparse.Namespace) -> int:
    if args.unpack and len(args.paths) > 1:
        args.refuse("--unpack takes one run folder")
    audits = []
    for path in args.paths:
        try:
            audits.append(verify(path.parent if path.name == "manifest.json" else path))
        except UserError as error:  # the other folders are still checked
            print(f"rollcall: {error}", file=sys.stderr)
    if args.json:
        print(json.dumps([vars(audit) | {"intact": audit.intact} for audit in audits], indent=2))
    elif audits:
        print("\n".join(printable(line) for audit in audits for line in _lines(audit)))
    if sum(audit.intact for audit in audits) < len(args.paths):
        return 1
    if args.unpack:
        _unpack(Path(audits[0].folder), args.unpack)
    return 0


def _lines(audit: Audit) -> list[str]:
    if audit.intact:
        return [f"{audit.folder}: all {audit.files:,} files match. The manifest's SHA-256 is {audit.manifest_sha256}."]
    found = [f"  {kind:7}  {name}" for kind in ("changed", "missing", "added") for name in getattr(audit, kind)]
    return [f"{audit.folder} does not match its manifest:", *found]


def _unpack(root: Path, project: Path) -> None:
    from rollcall.evidence.bundles.unpack import unpack

    needs = unpack(root, project)
    print(f"Wrote the job's project to {project}. Submit it with: rollcall -C {project} submit")
    for need in needs:
        print(printable(f"  It also needs {need}."))
    print(f"It is the same job, on the same code, if its id is again {JobSpec.read(RunFolder(root).spec).id}.")
