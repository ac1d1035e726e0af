"""What a job asks of admission, as listings and pages show it."""

from typing import Any

from taskflow.jobs.definition import Job
from taskflow.jobs.policies import Key


def admission_options(job: Job[...]) -> dict[str, Any]:
    """As JSON. A shared limit has the code's terms, which an operator may have changed."""
    it = job.policies
    return {
        "concurrency": it.concurrency,
        "concurrency_key": _named(it.concurrency_key),
        "rate": it.rate and str(it.rate),
        "rate_key": _named(it.rate_key),
        "limits": [
            {
                "name": each.name,
                "key": _named(each.key),
                "concurrency": each.concurrency,
                "rate": each.rate and str(each.rate),
            }
            for each in it.limits
        ],
        "order_key": _named(it.order_key),
        "fair_key": _named(it.fair_key),
        "batch": it.batch,
        "batch_wait": it.batch_wait if it.batch else None,
    }


def admission_in_words(job: Job[...]) -> dict[str, str]:
    """Only the options that it has."""
    it = job.policies
    wait = f", after {it.batch_wait:g} s at most" if it.batch_wait else ""
    said = {
        "Concurrency": it.concurrency and f"{it.concurrency:,} at once{_for_each(it.concurrency_key)}",
        "Rate": it.rate and f"{it.rate}{_for_each(it.rate_key)}",
        "Shared limits": ", ".join(f"{each.name}{_for_each(each.key)}" for each in it.limits),
        "Order key": _named(it.order_key),
        "Fair key": _named(it.fair_key),
        "Batch": it.batch and f"Up to {it.batch:,}{wait}",
    }
    return {name: words for name, words in said.items() if words}


def _named(key: Key | None) -> str | None:
    """A function gets brackets, which tell it from a parameter."""
    return key if key is None or isinstance(key, str) else f"{getattr(key, '__name__', type(key).__name__)}()"


def _for_each(key: Key | None) -> str:
    return f" for each {_named(key)}" if key else ""
