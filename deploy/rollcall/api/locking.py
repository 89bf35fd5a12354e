"""Pins the entries' container images to digests."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from rollcall.api.dialogue import Blocked
from rollcall.checks.context import Context
from rollcall.checks.engine import as_findings, run_rules
from rollcall.checks.finding import Finding, blocks
from rollcall.config.problem import Problem
from rollcall.config.project import load_project
from rollcall.registry.images import allows_private_images, container_images
from rollcall.registry.lock import Pin, write_lock
from rollcall.registry.reference import allowed_registries


@dataclass(frozen=True)
class Locked:
    pins: dict[str, Pin]
    earlier: dict[str, Pin]
    images: int  # the number that the entries use
    findings: list[Finding]
    unknown_architectures: dict[str, str]  # image → why
    failed: bool


def lock_images(root: Path, update: bool) -> Locked:
    """Writes the lock file. With `update`, the tags that it has already are looked up again."""
    from rollcall.registry.oci import look_up_all

    project = load_project(root)
    context = Context(project)
    if unreadable := as_findings(context, "schema", project.problems + project.policy_file.problems):
        raise Blocked(unreadable)  # an entry that cannot be read would lose its pin
    users = container_images(project, context.image_users)
    allowed = allowed_registries(project.policy.registries)
    pins = {str(image): context.lock[str(image)] for image in users if str(image) in context.lock}
    wanted = [image for image in users if image.registry in allowed and (update or str(image) not in pins)]
    answers = look_up_all(wanted, allowed, {}, allows_private_images(project))
    pins |= {name: answer.pin for name, answer in answers.items() if answer.pin}
    if pins != context.lock:
        write_lock(root, pins)

    failed = [image for image in wanted if not answers[str(image)].pin]
    problems = [Problem(users[image][0].place_of("image"), *answers[str(image)].explain(image)) for image in failed]
    findings = run_rules(context, ["image-public"]) + as_findings(context, "image-pullable", problems)
    unknown = {name: answer.detail for name, answer in answers.items() if answer.pin and answer.detail}
    return Locked(pins, dict(context.lock), len(users), findings, unknown, bool(failed) or blocks(findings))
