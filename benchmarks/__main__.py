"""`make bench`, or `python -m benchmarks [NAME ...]`."""

import platform
import time
import traceback
from dataclasses import replace

import click

from benchmarks import (
    admitting,
    awaiting,
    bloating,
    costing,
    crowding,
    draining,
    enduring,
    exporting,
    floors,
    footprint,
    gathering,
    in_django,
    listing,
    planning,
    reminding,
    running,
    serving,
    starting,
    stepping,
)
from benchmarks.interrupts import no_process_left
from benchmarks.rig import Rig, hardware, rig
from benchmarks.rows import Row, spreads, table

SPEED = {
    "drain": draining.drain,
    "kinds": draining.drain_other_kinds,
    "write": draining.drain_writing,
    "distant": draining.drain_distant,
    "isolated": running.isolated,
    "dispatch": starting.dispatching,
    "adispatch": awaiting.adispatching,
    "django": in_django.dispatching,
    "latency": starting.latency,
    "steps": stepping.steps,
    "workflows": stepping.workflows,
    "fan-out": gathering.fan_out,
    "floors": floors.floors,
    "keys": crowding.concurrency_keys,
    "policies": admitting.policies,
    "tenant": admitting.small_tenant,
    "window": admitting.full_window,
    "behind": crowding.behind_a_rate_limit,
    "queues": crowding.many_queues,
    "catch-up": planning.catching_up,
    "reminders": reminding.reminders,
    "csv": exporting.csv_speed,
    "formats": exporting.format_speed,
}
GROWTH = {
    "history": draining.drain_with_history,
    "snapshot": bloating.old_snapshot,
    "delayed": bloating.delayed_runs,
    "cost": costing.cost_of_a_job,
    "idle": starting.idling,
    "footprint": footprint.footprint,
    "in-flight": running.in_flight,
    "spread": starting.spreading,
    "parts": gathering.many_parts,
    "wakes": gathering.waking,
    "memory": exporting.export_memory,
    "entries": planning.planning,
    "requests": serving.requests,
    "pages": listing.task_pages,
    "prune": exporting.pruning,
    "dashboard": serving.dashboard,
}
#: Only by its name.
LONG = {"hour": enduring.an_hour}
BENCHMARKS = SPEED | GROWTH | LONG
GROUPS = {"speed": SPEED, "growth": GROWTH}


@click.command()
@click.argument("names", nargs=-1, type=click.Choice([*GROUPS, *BENCHMARKS]))
@click.option("--repeats", default=3, type=click.IntRange(1), show_default=True)
@click.option(
    "--scale", default=1.0, type=click.FloatRange(0, min_open=True), help="Shrink the work, for a quick look."
)
@click.option("--only", multiple=True, metavar="SIDE", help="Print just this side's samples, such as taskflow's.")
def main(names: tuple[str, ...], repeats: int, scale: float, only: tuple[str, ...]) -> None:
    """Print each sample, then a table of medians. Exits 1 if a target is missed, or some work was not done.

    A spread is the highest sample less the lowest, as a share of the median.
    """
    chosen = dict.fromkeys(each for name in names or GROUPS for each in GROUPS.get(name, [name]))
    with no_process_left(), rig(repeats, scale, only) as servers:
        postgres = servers.postgres.sql("SHOW server_version")[0][0].split()[0]
        redis = servers.redis.client.info()["redis_version"]
        results = {name: _rows_of(name, servers) for name in chosen}
    rows = [row for each in results.values() for row in each or () if not only]
    if rows:
        print(f"\n{hardware()}; Python {platform.python_version()}, PostgreSQL {postgres}, Redis {redis}")
        print(f"Medians of {repeats}, at scale {scale:g}\n\n{table(rows)}")
    if broken := [name for name, each in results.items() if each is None]:
        raise click.ClickException(f"These did not finish: {', '.join(broken)}.")
    raise SystemExit(any(row.met is False for row in rows))


def _rows_of(name: str, servers: Rig) -> list[Row] | None:
    """None if it failed, which does not cost the other benchmarks their results."""
    print(name, flush=True)
    began, servers.latest = time.monotonic(), {}
    try:
        return [
            replace(row, spread=row.spread or spreads(*servers.latest.values())) for row in BENCHMARKS[name](servers)
        ]
    except Exception:
        traceback.print_exc()
        return None
    finally:
        print(f"  took {time.monotonic() - began:.0f} s", flush=True)


main()
