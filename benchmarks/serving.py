"""Requests, as the tables grow."""

import statistics
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial

import httpx

from benchmarks.draining import HISTORY, fill_history
from benchmarks.exporting import TASKS, client_of, with_tasks
from benchmarks.rig import Rig, Row, timed
from shared.seeding import seed

REQUESTS = 100


def requests(rig: Rig) -> Iterator[Row]:
    sizes = {"few": with_tasks(rig, 10_000), "many": with_tasks(rig, rig.sized(TASKS))}
    with ExitStack() as stack:
        clients = {}
        for size, template in sizes.items():
            site = stack.enter_context(rig.site(template))
            clients[size] = {"admin": client_of(site, 1), "member": client_of(site, 2)}
            rig.sql("CHECKPOINT")
        for work, who, request in (
            ("An admin's page of tasks", "admin", _page),
            ("A member's page of tasks", "member", _page),
            ("`POST /exports`", "member", _post_export),
        ):
            ms = rig.medians(**{size: partial(_median_ms, request, clients[size][who]) for size in sizes})
            ratio = ms["many"] / ms["few"]
            ours, beside = f"{ms['many']:.1f} ms", f"10,000: {ms['few']:.1f} ms"
            yield Row(f"{work}, of {rig.sized(TASKS):,}", ours, beside, f"{ratio:.2f}×", "1.5×", ratio <= 1.5)


def dashboard(rig: Rig) -> Iterator[Row]:
    with rig.site() as site:
        seed(1, 0)
        rig.sql("UPDATE users SET admin = true")
        fill_history(rig)
        client = client_of(site, 1)
        filters = (
            "",
            "?state=failed",
            "?state=cancelled",
            "?queue=mail",
            "?job=tasks:remind",
            "?queue=mail&state=done",
            "/500",
        )
        pages = ["/ops", "/ops?period=day", "/ops/schedule", "/metrics", *(f"/ops/runs{each}" for each in filters)]
        seconds = rig.medians(**{page: partial(timed, partial(_get, client, page)) for page in pages})
    slowest = max(seconds, key=seconds.__getitem__)
    ours = f"`/ops` {seconds['/ops'] * 1000:.0f} ms; slowest `{slowest}` {seconds[slowest] * 1000:.0f} ms"
    yield Row(f"The dashboard, with {rig.sized(HISTORY):,} runs", ours, "", "", "", None)


def _get(client: httpx.Client, path: str) -> httpx.Response:
    return client.get(path).raise_for_status()


def _page(client: httpx.Client) -> float:
    return timed(lambda: _get(client, "/api/v1/tasks"))


def _post_export(client: httpx.Client) -> float:
    response = client.post("/api/v1/exports").raise_for_status()
    client.delete(response.headers["Location"])  # to stay under the limit on pending exports
    return response.elapsed.total_seconds()


def _median_ms(request: Callable[[httpx.Client], float], client: httpx.Client) -> float:
    return statistics.median(request(client) for _ in range(REQUESTS)) * 1000
