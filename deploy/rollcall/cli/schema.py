"""Print a JSON Schema, or write them all where the files' first lines tell an editor to look."""

from __future__ import annotations

import argparse
import json

from rollcall.api.starter import write_schemas
from rollcall.config.editor_schema import editor_schema
from rollcall.config.reference import reference
from rollcall.config.schema import FILE_KINDS


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kind", nargs="?", choices=FILE_KINDS, default="master", help="default: master")
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true", help="print the schema (the default)")
    output.add_argument("--write", action="store_true", help="write every schema to configs/schemas/")
    output.add_argument("--markdown", action="store_true", help="print a reference of every key")


def run(args: argparse.Namespace) -> int:
    if args.write:
        folder = write_schemas(args.root)
        print(f"Wrote {folder.relative_to(args.root)}/. For completion in an editor, start each master file with:")
        print("# yaml-language-server: $schema=schemas/master.json")
    else:
        print(reference() if args.markdown else json.dumps(editor_schema(args.kind), indent=2, ensure_ascii=False))
    return 0
