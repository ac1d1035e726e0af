"""The options that `Job.using` takes for one dispatch."""

from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from functools import partial
from typing import Any, TypedDict

from taskflow.base import options
from taskflow.base.errors import BadInput
from taskflow.base.options import Duration
from taskflow.jobs.labels import Labels, RunKey


class Using(TypedDict, total=False):
    """None stands for the job's own."""

    queue: str | None
    priority: int | None
    tries: int | None
    timeout: Duration | None
    tags: Sequence[str] | None
    delay: Duration | None
    at: datetime | None
    expires: Duration | datetime | None
    unique: object
    debounce: object
    max_wait: Duration | None


_FIELDS: dict[str, tuple[str, Callable[[Any], object]]] = {
    "queue": ("queue", options.queue_name),
    "priority": ("priority", options.priority),
    "tries": ("tries", partial(options.count, "tries")),
    "timeout": ("timeout", partial(options.seconds, "timeout", least=0.001)),
    "delay": ("delay", partial(options.seconds, "delay")),
    "at": ("at", partial(options.instant, "at")),
    "max_wait": ("max_wait", partial(options.seconds, "max_wait")),
}


def request_fields(chosen: Using) -> dict[str, Any]:
    """The options as fields of a `Request`, but for its labels."""
    options.refuse_unknown(chosen, Using.__annotations__)
    given = {name: value for name, value in chosen.items() if value is not None}
    fields: dict[str, Any] = {field: check(given[name]) for name, (field, check) in _FIELDS.items() if name in given}
    if "at" in fields and fields.get("delay"):
        raise BadInput("Give `at` or `delay`, not both.")
    if "unique" in given and "debounce" in given:
        raise BadInput("Give `unique` or `debounce`, not both: one keeps the first arguments, the other the last.")
    if "max_wait" in given and "debounce" not in given:
        raise BadInput("`max_wait` needs `debounce`.")
    if isinstance(expires := chosen.get("expires"), datetime):
        fields["expires_at"] = options.instant("expires", expires)
    elif expires is not None:
        lasts = options.seconds("expires", expires, least=0.001)
        fields["expires_in"] = fields.get("delay", 0) + lasts
        fields["expires_at"] = fields["at"] + timedelta(seconds=lasts) if "at" in fields else None
    return fields


def labels_in(chosen: Using) -> Labels | None:
    given: dict[str, Any] = {name: value for name, value in chosen.items() if value is not None}
    key = next((RunKey(option, given[option]) for option in ("unique", "debounce") if option in given), None)
    tags = options.tags(given.get("tags", ()))
    return Labels(tags, key) if tags or key else None
