"""The registry hands each image to an anonymous client, for the runner's CPU architecture."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from rollcall.checks.context import Context
from rollcall.config.entry import Entry
from rollcall.config.problem import BLOCKING, WARNING, Problem, listing
from rollcall.registry.answer import LOCK_IT, MISSING, PRIVATE
from rollcall.registry.images import allows_private_images, container_images
from rollcall.registry.lock import Pin
from rollcall.registry.reference import ImageRef, allowed_registries

SEVERITY = BLOCKING
WHY = "A job whose image cannot be imported fails only after its wait in the queue."

_LOG_IN = "Check its name, and put your login in ~/.config/enroot/.credentials, or use `apptainer registry login`."


def check(context: Context) -> Iterator[Problem]:
    users = container_images(context.project, context.image_users)
    allowed = allowed_registries(context.project.policy.registries)
    # A hook must be instant, so only a submission asks again for what is locked.
    wanted = [image for image in users if image.registry in allowed]
    wanted = [image for image in wanted if context.submitting or str(image) not in context.lock]
    if wanted and not context.offline:
        from rollcall.registry.oci import look_up_all

        asked = {
            str(image): dataclasses.replace(image, digest=image.digest or _kept(context, image)) for image in wanted
        }
        answers = look_up_all(asked.values(), allowed, context.lock, allows_private_images(context.project))
        context.answers.update({name: answers[str(image)] for name, image in asked.items()})
    for image, entries in users.items():
        if image.registry in allowed:
            yield from _judge(context, image, entries)
        elif context.submitting and not (image.digest or str(image) in context.lock or _blocked_as_private(context)):
            fix = f"Add {image.registry} to the policy's `registries`, or end the name with its `@sha256:` digest."
            yield _unknown(context, entries[0], f"{image} is not locked, and the policy allows no look-up.", fix)


def _kept(context: Context, image: ImageRef) -> str | None:
    """Returns the digest that an unlocked tag had when it was first submitted."""
    follows_tag = not context.submitting or context.update_revisions or str(image) in context.lock
    return None if follows_tag else context.resolved.digests.get(str(image))


def _judge(context: Context, image: ImageRef, entries: list[Entry]) -> Iterator[Problem]:
    answer = context.answers.get(str(image))
    pin = context.lock.get(str(image)) or (answer.pin if answer else None)
    if answer and answer.status == MISSING and (kept := _kept(context, image)):
        message = f"{image} was first submitted as {kept[:19]}, which {image.registry} no longer has."
        yield Problem(entries[0].place_of("image"), message, "Pass --update-revisions, to follow the tag.")
    elif answer and answer.status == PRIVATE and allows_private_images(context.project):
        yield Problem(entries[0].place_of("image"), f"{image.registry} refuses {image} to you.", _LOG_IN)
    elif answer and answer.refused:
        yield from (Problem(entry.place_of("image"), *answer.explain(image)) for entry in entries)
    elif pin:
        context.resolved.digests[str(image)] = pin.digest
        yield from _architecture(context, image, pin, entries)
    elif _kept(context, image):  # `images import` or an earlier submission has pinned it, where there was internet
        return
    elif answer:
        yield _unknown(context, entries[0], *answer.explain(image))
    else:
        yield _unknown(context, entries[0], f"the image {image} is not locked, and was not looked up.", LOCK_IT)


def _architecture(context: Context, image: ImageRef, pin: Pin, entries: list[Entry]) -> Iterator[Problem]:
    for entry in entries:
        runner = context.project.runners.get(entry.runner)
        if not runner or runner.arch in pin.architectures:
            continue
        if pin.architectures:
            message = (
                f"{image} is built for {listing(pin.architectures)}, but the runner `{runner.name}` is {runner.arch}."
            )
            yield Problem(
                entry.place_of("image"), message, f"Use a tag for {runner.arch}, or correct the runner's `arch`."
            )
        else:
            message = f"the CPU architecture of {image} is unknown, and the runner `{runner.name}` needs {runner.arch}."
            fix = "Run `rollcall images lock --update`, which says why."
            yield Problem(entry.place_of("image"), message, fix, severity=WARNING)


def _unknown(context: Context, entry: Entry, message: str, fix: str) -> Problem:
    queueing = context.submitting and not context.dry_run
    return Problem(entry.place_of("image"), message, fix, severity=BLOCKING if queueing else WARNING)


def _blocked_as_private(context: Context) -> bool:
    return context.project.policy.severities.get("image-public", BLOCKING) == BLOCKING
