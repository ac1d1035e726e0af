"""Matching a pass's steps with their records, across a deploy. A step that is renamed must not repeat its effect."""

import re
from collections.abc import Iterable
from functools import cached_property

from taskflow.jobs.workflow.origins import Origin
from taskflow.jobs.workflow.source import named_steps
from taskflow.jobs.workflow.step import CALLS, Step
from taskflow.ledger.steps import Recorded
from taskflow.ledger.workflow_tables import ACTS, Kind

#: What is added to the name of a step that the workflow calls again, after it has raised.
REPEAT = re.compile(r" #\d+$")


class Records:
    """What earlier passes recorded, by the names that the code has for it now."""

    def __init__(self, recorded: Iterable[Recorded]) -> None:
        self._by_name: dict[str, Recorded] = {each.name: each for each in recorded}
        #: Those that the pass has yet to reach. A call that has only raised so far is none of them.
        self.unreached: dict[str, Recorded] = {
            name: each for name, each in self._by_name.items() if each.finished_at or each.kind not in CALLS
        }
        self.last_position = max((each.position or 0 for each in self._by_name.values()), default=0)
        self.awaited = {each.name for each in self._by_name.values() if each.awaited}
        self._beyond = 0
        #: The steps that `run.renamed` has named.
        self.vouched_for: set[str] = set()
        self._behind_a_cursor: set[str] = set()
        #: The recorded calls whose own step has made another, each with that step's name.
        self._met_by_another: dict[object, str] = {}
        self._origins: dict[int, Origin] = {}

    def __bool__(self) -> bool:
        return bool(self._by_name)

    def get(self, name: str) -> Recorded | None:
        return self._by_name.get(name)

    def add(self, name: str, recorded: Recorded | None) -> None:
        """One that this pass has made, and may reach again."""
        if recorded:
            self._by_name[name] = recorded
            self._origins.pop(recorded.id, None)

    def reach(self, name: str) -> Recorded | None:
        if recorded := self.unreached.pop(name, None):
            self._beyond = max(self._beyond, recorded.after)
            if recorded.kind == Kind.CURSOR:
                self._skip_what_it_has_passed(recorded)
        return self._by_name.get(name)

    def rename(self, old: str, new: str | None) -> None:
        """With its repeats."""
        for name in [each for each in self._by_name if old in (each, REPEAT.sub("", each))]:
            now = new and new + name.removeprefix(old)
            was_unreached = self.unreached.pop(name, None)
            if now and (now == name or now not in self._by_name):
                self._by_name[now] = self._by_name.pop(name)
                self.vouched_for.add(now)
                self.unreached |= {now: was_unreached} if was_unreached else {}
            elif not now:
                del self._by_name[name]
        self.vouched_for |= {new} if new else set()

    @cached_property
    def has_digests(self) -> bool:
        """Whether any is from 0.2.0, and so knows its call only by a digest."""
        return any(self.origin_of(each).call for each in self._by_name.values() if each.origin)

    def origin_of(self, recorded: Recorded) -> Origin:
        if recorded.id not in self._origins:
            self._origins[recorded.id] = Origin.of(recorded.origin)
        return self._origins[recorded.id]

    def misfit(self, step: Step) -> str | None:
        """Why the step's record was not made for it."""
        recorded, name = step.recorded, step.name
        if recorded is None or not (recorded.finished_at or recorded.kind not in CALLS):
            if not (step.origin and self._met_by_another):
                return None
            others = map(self._met_by_another.get, step.origin.calls)
            return next(filter(None, (self._mix_up(step, each) for each in others)), None)
        if recorded.kind != step.kind and {recorded.kind, step.kind} != CALLS:
            return f"{name!r} was recorded as a {recorded.kind}, and is now a {step.kind}."
        if not (step.origin and recorded.origin) or name in self.vouched_for:
            return None
        then = self.origin_of(recorded)
        if argument := step.origin.other_argument(then):
            return f"The {step.kind} {name!r} was recorded with another value for its argument {argument}."
        if step.origin.makes_the_call_of(then) or (then.callee == step.origin.callee and not then.state):
            return None
        # With other objects, another function or a record from 0.2.0, only the call of another step shows a mix-up.
        self._met_by_another |= dict.fromkeys(() if then.changes else then.calls, name)
        other = next(filter(None, map(self._by_call.get, step.origin.calls)), None)
        return self._mix_up(step, other) if then.calls and not then.changes else None

    def _mix_up(self, step: Step, other: str | None) -> str | None:
        if other is None or step.name in self.vouched_for or other in self.vouched_for:
            return None
        return f"The {step.kind} {step.name!r} makes the call that was recorded for {other!r}."

    def predecessor_of(self, step: Step) -> str | None:
        """The recorded step that this new one may be, renamed. In doubt, it may."""
        name, origin, kinds = step.name, step.origin, ACTS if step.kind in ACTS else [step.kind]
        for old, recorded in self.unreached.copy().items():
            is_in_doubt = not (recorded.cancelled or old in self.vouched_for)
            if origin and recorded.origin and recorded.kind in kinds and is_in_doubt:
                then = self.origin_of(recorded)
                if self._may_have_become(REPEAT.sub("", name), origin, REPEAT.sub("", old), then, recorded):
                    return old
        return None

    def left_out(self) -> str | None:
        """A recorded step that the pass has not reached. A cursor skips some by design."""
        for name, each in self.unreached.copy().items():
            if not (each.cancelled or each.name in self._behind_a_cursor) and not (
                each.origin and self.origin_of(each).inside
            ):
                return name
        return None

    def _skip_what_it_has_passed(self, cursor: Recorded) -> None:
        for each in self.unreached.copy().values():
            if each.after >= cursor.after and each.finished_at and each.finished_at <= cursor.finished_at:
                self._behind_a_cursor.add(each.name)

    def _may_have_become(self, name: str, origin: Origin, old: str, then: Origin, recorded: Recorded) -> bool:
        if then.inside and (outer := self._by_name.get(then.inside)) and outer.finished_at:
            return False  # its outer step is not called again
        is_ahead = (recorded.position or recorded.after + 1) > self._beyond
        is_the_same_call = origin.makes_the_call_of(then)
        if not (is_ahead or is_the_same_call):
            return False
        named = [each for each in named_steps(then.module, then.function) if each.pattern.fullmatch(old)]
        if named and recorded.name in self._behind_a_cursor:
            return False
        patterns = [each.pattern for each in named if not each.is_variable]
        if is_ahead:
            return is_the_same_call or not patterns
        return not any(each.fullmatch(name) for each in patterns)  # or else it is the next round of a loop

    @cached_property
    def _by_call(self) -> dict[object, str]:
        named = ((self.origin_of(each), name) for name, each in self._by_name.items() if each.origin)
        return {call: name for origin, name in named for call in origin.calls}
