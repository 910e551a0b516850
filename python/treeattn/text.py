"""Counts and lists in messages."""

from collections.abc import Sequence


def count(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'' if n == 1 else 's'}"


def listing(names: Sequence[object], limit: int = 6) -> str:
    shown = ", ".join(repr(name[:60] if isinstance(name, str) else name) for name in names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit:,} more"
