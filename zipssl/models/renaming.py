"""From another toolkit's names for tensors to ours."""

import re
from collections.abc import Sequence

Renames = Sequence[tuple[str, str]]  # a pattern for the start of their name, and its replacement


def renamed(key: str, renames: Renames) -> str | None:
    """By the first pattern that matches, if any does."""
    for pattern, replacement in renames:
        if re.match(pattern, key):
            return re.sub(pattern, replacement, key, count=1)
    return None
