"""Lists in a finding's sentences, which name the first few and say how many they leave out."""

from collections.abc import Mapping, Sequence

LISTED = 5


def some_of(names: Sequence[str], between: str = ", ") -> str:
    return between.join(names[:LISTED]) + (f" and {len(names) - LISTED:,} more" if len(names) > LISTED else "")


def worst_first(counts: Mapping[str, int]) -> str:
    return some_of([f"{name} ({counts[name]:,})" for name in sorted(counts, key=lambda name: (-counts[name], name))])
