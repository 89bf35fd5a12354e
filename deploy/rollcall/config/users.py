"""Names the users who share a runs folder."""

from __future__ import annotations

import functools
import os
import pwd


def user_name(uid: int | None = None) -> str:
    """Returns the name of a user, by default this process's. A node may know only the number."""
    return _name_of(os.getuid() if uid is None else uid)


@functools.cache
def _name_of(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"user {uid}"
