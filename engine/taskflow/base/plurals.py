"""Counts in sentences."""


def plural(count: int, one: str, many: str | None = None) -> str:
    """`1 run` and `1,200 runs`. Give both forms where an s is not enough, as in `"run has", "runs have"`."""
    return f"{count:,} {one if count == 1 else many or one + 's'}"
