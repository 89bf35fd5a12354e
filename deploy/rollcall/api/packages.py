"""Adds the libraries that a project's code imports to its overlay's lock."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from rollcall.api.dialogue import Blocked
from rollcall.checks.context import Context
from rollcall.checks.engine import as_findings
from rollcall.cluster.state import kit
from rollcall.config.paths import kit_dir
from rollcall.config.project import load_project
from rollcall.registry.overlay import IN_IMAGE
from rollcall.registry.packages import look_up
from rollcall.spec import UserError, write_atomically
from rollcall.spec.pins import canonical, pins_in, with_pin
from rollcall.spec.releases import release_of_image
from rollcall.spec.text import decode


@dataclass
class Overlay:
    name: str  # of its lock, from the project's root
    text: str
    added: dict[str, str] = field(default_factory=dict)  # package → version
    notes: list[str] = field(default_factory=list)


def add_packages(root: Path, packages: Sequence[str]) -> list[Overlay]:
    """Writes the project's copy of each lock that its images use, and none unless every package was found."""
    wanted = [_requirement(each) for each in packages]
    project = load_project(root)
    context = Context(project)
    if unreadable := as_findings(context, "schema", project.problems):
        raise Blocked(unreadable)
    entries = [entry for entry in context.image_users if project.uses_container(entry)] or context.image_users
    runners = [project.runners[entry.runner] for entry in entries if entry.runner in project.runners]
    architectures = sorted({runner.arch for runner in runners}, reverse=True) or ["x86_64"]
    locks = sorted({release_of_image(entry.image).overlay for entry in entries})
    overlays = [_extended(root, lock, wanted, architectures) for lock in locks]
    for overlay in overlays:
        if overlay.added:
            (root / overlay.name).parent.mkdir(exist_ok=True)
            write_atomically(root / overlay.name, overlay.text)
    return overlays


def _requirement(text: str) -> Requirement:
    """Parses a requirement.

    A package of one of Rollcall's extras, such as reasoning-gym, gets that extra's version unless it names one.
    """
    with contextlib.suppress(InvalidRequirement):
        if not (wanted := Requirement(text)).url:
            ours = {canonical(each.name): each for each in map(Requirement, metadata.requires("rollcall") or ())}
            wanted.specifier = wanted.specifier or ours.get(canonical(wanted.name), wanted).specifier
            return wanted
    raise UserError(f"`{text}` names no package of an index. Write it as `trl` or `trl==1.21.0`.")


def _extended(root: Path, lock: str, wanted: list[Requirement], architectures: Collection[str]) -> Overlay:
    """Returns the overlay with the wanted packages and their dependencies added.

    No added package hides one of the image's, or moves a pin of Rollcall's.
    """
    overlay = Overlay(f"images/{lock}", decode(kit.overlay_lock(root, lock).read_bytes()))
    ours = pins_in((kit_dir() / overlay.name).read_text())
    waiting, seen = [(each, "") for each in wanted], set[str]()
    while waiting:
        requirement, user = waiting.pop(0)
        if str(requirement) in seen:
            continue
        seen.add(str(requirement))
        name = canonical(requirement.name)
        version = pins_in(overlay.text).get(name)
        fits = version == "" or (version is not None and requirement.specifier.contains(version, prereleases=True))
        if version is None and name in IN_IMAGE:
            overlay.notes += [] if user else [f"vLLM's image has {name}."]
        elif version is None or not (fits or user or name in ours):
            package = look_up(requirement, architectures)
            overlay.text = with_pin(overlay.text, name, package.version, package.hashes)
            overlay.added[name] = package.version
            waiting += [(each, f"{name} {package.version}") for each in package.requires]
        elif not fits:
            cause = f"{user or 'You'} asked for {name}{requirement.specifier}, and the overlay has to keep {version}"
            raise UserError(f"{cause}. Nothing was added. Name another version, as in `PACKAGE==VERSION`.")
        elif not user:
            overlay.notes.append(f"{overlay.name} has {name} {version}.")
    return overlay
