"""Waiting for file descriptors, whatever their numbers. `select` fails from 1,024 on."""

import select
from collections.abc import Iterable


def readable(descriptors: Iterable[int], seconds: float) -> set[int]:
    watched = select.poll()
    for each in descriptors:
        watched.register(each, select.POLLIN)
    return {each for each, _ in watched.poll(seconds * 1000)}
