"""Check this machine's Slurm, containers, filesystems and GPU driver, and propose runners for configs/runners.yaml."""

from __future__ import annotations

import argparse
import json

import yaml

from rollcall.cluster.doctor.proposals import proposed_runners
from rollcall.cluster.doctor.site_checks import observe
from rollcall.config.project import load_project


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the checks and the proposal as JSON")


def run(args: argparse.Namespace) -> int:
    observations = list(observe(args.root, list(load_project(args.root).runners.values())))
    runners = proposed_runners(args.root)
    if args.json:
        print(json.dumps({"checks": [each._asdict() for each in observations], "runners": runners}))
    else:
        width = max(len(each.subject) for each in observations)
        for each in observations:
            print(f"{each.level:7}  {each.subject:{width}}  {each.text}")
        print("\n# Proposed for configs/runners.yaml; `arch` is this machine's.")
        print(yaml.safe_dump({"runners": runners}, sort_keys=False), end="")
    return int(any(each.level == "problem" for each in observations))
