"""The app's own objects among a step's arguments, such as a cart, a client or a workflow's `self`.

Nothing shows whether one is state, whose changes a later pass needs, or a service that keeps a token or a count. So
what a step assigns to its attributes is recorded, and a later pass assigns that again, to an object that lacks it.
"""

from collections.abc import Mapping
from typing import Any

from taskflow.jobs.values.ordered_sets import in_stored_order
from taskflow.jobs.values.pickling import pickled, signed, unpickled, verified
from taskflow.jobs.workflow.fingerprints import attributes_of, fingerprint, fingerprints

#: By `argument.attribute`: its fingerprint before the step, and its pickled value after it, or None if it was deleted.
Changes = dict[str, tuple[str | None, str | None]]


def state_of(objects: Mapping[str, Any]) -> dict[str, str]:
    """The fingerprint of each attribute that is data."""
    return fingerprints(_attributes(objects)) if objects else {}


def changes_in(objects: Mapping[str, Any], before: Mapping[str, str]) -> Changes:
    now = _attributes(objects)
    changed = [path for path, found in fingerprints(now).items() if before.get(path) != found]
    changes: Changes = {path: (before.get(path), signed(pickled(now[path]))) for path in changed}
    return changes | {path: (before[path], None) for path in before.keys() - now.keys()}


def make_again(objects: Mapping[str, Any], changes: Changes) -> None:
    """An attribute that is not as it was before the step belongs to a shared object, which has gone on since."""
    now = _attributes(objects)
    for path, (before, stored) in changes.items():
        name, _, attribute = path.partition(".")
        if name not in objects or (fingerprint(now[path]) if path in now else None) != before:
            continue
        if stored is None:
            object.__delattr__(objects[name], attribute)
        else:
            _assign(objects[name], attribute, now.get(path), in_stored_order(unpickled(verified(stored))))


def _assign(owner: Any, attribute: str, old: Any, new: Any) -> None:
    """A container is filled anew, since other variables may name it too."""
    if isinstance(old, list) and isinstance(new, list):
        old[:] = new
    elif isinstance(old, dict) and isinstance(new, dict):
        old.clear()
        old.update(new)
    else:
        object.__setattr__(owner, attribute, new)


def _attributes(objects: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{name}.{each}": value for name, it in objects.items() for each, value in attributes_of(it).items()}
