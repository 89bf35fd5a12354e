"""Pin the entries' container images to digests, and look after the imported ones."""

from __future__ import annotations

import argparse
import dataclasses
import json
import sys

from rollcall.checks.context import Context
from rollcall.checks.engine import as_findings, run_rules
from rollcall.checks.finding import blocks
from rollcall.cli import images_cache
from rollcall.cli.findings import print_findings
from rollcall.config.paths import IMAGE_LOCK
from rollcall.config.problem import Problem
from rollcall.config.project import load_project
from rollcall.registry.images import container_images
from rollcall.registry.lock import write_lock
from rollcall.registry.reference import allowed_registries
from rollcall.wording import plural


def configure(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    summary = f"pin each tag to its digest and architectures, in {IMAGE_LOCK}"
    lock = commands.add_parser("lock", help=summary, description=summary)
    lock.add_argument("--update", action="store_true", help="look locked tags up again, and move their pins")
    lock.add_argument("--json", action="store_true", help="print the pins as JSON")
    lock.set_defaults(action=_lock)
    images_cache.add_commands(commands)


def run(args: argparse.Namespace) -> int:
    return int(args.action(args))


def _lock(args: argparse.Namespace) -> int:
    from rollcall.registry.oci import look_up_all

    project = load_project(args.root)
    context = Context(project)
    if unreadable := as_findings(context, "schema", project.problems + project.policy_file.problems):
        print_findings(unreadable)  # an entry that cannot be read would lose its pin
        return 1
    users = container_images(project, project.entries)
    allowed = allowed_registries(project.policy.registries)
    pins = {str(image): context.lock[str(image)] for image in users if str(image) in context.lock}
    wanted = [image for image in users if image.registry in allowed and (args.update or str(image) not in pins)]
    answers = look_up_all(wanted, allowed, {})
    pins |= {name: answer.pin for name, answer in answers.items() if answer.pin}
    if pins != context.lock:
        write_lock(args.root, pins)

    failed = [image for image in wanted if not answers[str(image)].pin]
    problems = [Problem(users[image][0].place_of("image"), *answers[str(image)].explain(image)) for image in failed]
    findings = run_rules(context, ["image-public"]) + as_findings(context, "image-pullable", problems)
    print_findings(findings)
    for name, answer in answers.items():
        if answer.pin and answer.detail:
            print(f"The architectures of {name} are unknown: {answer.detail}.", file=sys.stderr)
    if args.json:
        print(json.dumps([{"image": name, **dataclasses.asdict(pin)} for name, pin in pins.items()], indent=2))
    else:
        for name, pin in pins.items():
            state = "added" if name not in context.lock else "kept" if pin == context.lock[name] else "moved"
            print(f"{state:<5}  {name}  {pin.digest[:19]}  {','.join(pin.architectures)}")
        print(f"{len(pins)} of {plural(len(users), 'image')} locked in {IMAGE_LOCK}.")
    return 1 if failed or blocks(findings) else 0
