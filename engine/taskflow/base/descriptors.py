"""Waiting for file descriptors, whatever their numbers. `select` fails from 1,024 on."""

import select
from collections.abc import Iterable


def readable(descriptors: Iterable[int], seconds: float | None) -> set[int]:
    if not hasattr(select, "poll"):  # eventlet removes it, and puts in a `select` that takes any number
        return set(select.select(list(descriptors), [], [], seconds)[0])
    watched = select.poll()
    for each in descriptors:
        watched.register(each, select.POLLIN)
    return {each for each, _ in watched.poll(seconds and seconds * 1000)}
