"""Workflows that a seed generates, as ordinary source code, and the plain function that each stands for."""

import asyncio
import inspect
import random
from collections import Counter
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from functools import cache
from itertools import count
from types import SimpleNamespace

from taskflow import PartsFailed, Permanent, RunFailed, current_run, job
from tests.support.jobs import write_effect


@dataclass
class Line:
    item: str
    price: Decimal


VALUES = [0, 7, "text", None, Decimal("5.00"), (1, b"\xff"), {3: date(2027, 1, 2)}, [Line("tea", Decimal("2.50"))]]
#: How often each function was called in this process, by its label.
calls = Counter()


class Declined(Exception):
    def __init__(self, label, *, amount):
        super().__init__(f"{label} was declined")
        self.amount = amount


def give(label, place):
    calls[label] += 1
    return VALUES[place]


def letters(label) -> set[str]:
    calls[label] += 1
    return set("abc")


def decline(label):
    calls[label] += 1
    raise Declined(label, amount=Decimal("5.00"))


def falter(label):
    """It fails the first time in each process."""
    calls[label] += 1
    if calls[label] == 1:
        raise ConnectionError
    return label


def write(db, label):
    write_effect(db)
    return label


async def in_turn(label, turn):
    await turn.wait()
    calls[label] += 1
    return label


@job("generated:part", tries=25, backoff=0)
def part(label: str, place: int):
    calls[label] += 1
    if place < 0:
        raise Permanent(label)
    return VALUES[place]


@job("generated:flow", tries=25, backoff=0)
def flow(seed: int, prefix: str) -> str:
    return function_of(seed)(current_run(), part, prefix)


def signal_for(name):
    """A signal is sent only if its name says so."""
    return {"for": name} if name.startswith("sent") else None


class _Writer:
    def __init__(self, seed):
        self.dice, self.numbers, self.is_async = random.Random(seed), count(), seed % 2 == 1

    def source(self):
        lines = ["def flow(run, part, prefix):", "    out = []", *self.block(4, 1, ""), "    return repr(out)"]
        if self.is_async:
            return "async " + "\n".join(lines)
        return "\n".join(lines).replace("await ", "")

    def block(self, size, depth, suffix):
        kinds = [self.step, self.commit, self.tries, self.gather, self.sleep, self.wait, self.choice, self.repeat]
        kinds += [self.catch, self.catch, self.branch, self.loop] if depth < 3 else []
        kinds += [self.race, self.race, self.waits, self.loser] if self.is_async else []
        chosen = (self.dice.choice(kinds)(f"{next(self.numbers)}{suffix}", depth, suffix) for _ in range(size))
        return [f"    {line}" for lines in chosen for line in lines]

    def place(self):
        return self.dice.randrange(len(VALUES))

    def step(self, n, *_):
        return [f'out.append(await run.step(f"give{n}", give, f"{{prefix}}{n}", {self.place()}))']

    def commit(self, n, *_):
        return [f'out.append(await run.commit(f"write{n}", write, f"{n}"))']

    def tries(self, n, *_):
        step = f'run.using(tries=30, backoff=0.001).step(f"falter{n}", falter, f"{{prefix}}{n}")'
        return [f"out.append((await {step}).removeprefix(prefix))"]

    def repeat(self, n, *_):
        step = f'await run.step(f"again{n}", decline, f"{{prefix}}{n}")'
        return [
            "for _ in range(2):",
            "    try:",
            f"        {step}",
            "    except Declined:",
            "        out.append('again')",
        ]

    def gather(self, n, *_):
        parts = f'[part.part(f"{{prefix}}{n}-{{each}}", each) for each in ({self.place()}, -1)]'
        return [
            f'results = await run.gather(f"gather{n}", {parts}, allow_failures=True)',
            "out.append([results[0], isinstance(results[1], RunFailed)])",
        ]

    def sleep(self, n, *_):
        return [f'await run.sleep(f"sleep{n}", {self.dice.choice([-1, 0.005])})']

    def wait(self, n, *_):
        return [f"out.append(await {self.signal(n, self.dice.random() < 0.7)})"]

    def signal(self, n, is_sent):
        return f'run.wait_for(f"sent{n}")' if is_sent else f'run.wait_for(f"silent{n}", timeout=0.005)'

    def choice(self, n, *_):
        return [f'out.append(await run.wait_for_any(f"choice{n}", [f"silent{n}", f"sent{n}"]))']

    def catch(self, n, depth, suffix):
        raising = self.dice.choice(
            [
                f'await run.step(f"decline{n}", decline, f"{{prefix}}{n}")',
                f'await run.call(f"call{n}", part.part(f"{{prefix}}{n}", -1))',
                "pass",
            ]
        )
        return [
            "try:",
            *self.block(1, depth + 1, suffix),
            f"    {raising}",
            f"except Exception as error{depth}:",
            *self.block(1, depth + 1, suffix),
            f"    out.append((type(error{depth}).__name__, getattr(error{depth}, 'amount', 0) * 2))",
        ]

    def branch(self, n, depth, suffix):
        test = f'if await run.step(f"if{n}", give, f"{{prefix}}{n}", {self.place()}):'
        return [test, *self.block(1, depth + 1, suffix), "else:", *self.block(1, depth + 1, suffix)]

    def loop(self, n, depth, suffix):
        items, each = f'enumerate(await run.step(f"letters{n}", letters, f"{{prefix}}{n}"))', f"{{place{depth}}}"
        return [
            f"seen{depth} = []",
            f"for place{depth}, letter in {items}:",
            f'    await run.step(f"letter{n}-{each}", give, f"{{prefix}}{n}{{letter}}", 0)',
            f"    seen{depth}.append(letter)",
            *(self.block(1, depth + 1, f"{suffix}-{each}") if depth == 1 else ()),
            f"out.append(sorted(seen{depth}))",
        ]

    def race(self, n, *_):
        """Each step may end once the workflow has seen the one before it, which is not the order of the code."""
        order = self.dice.sample(range(3), 3)
        steps = f'[run.step(f"race{n}-{{k}}", in_turn, f"{{prefix}}{n}-{{k}}", turns[k]) for k in range(3)]'
        return [
            "turns = [asyncio.Event() for _ in range(4)]",
            f"turns[{order[0]}].set()",
            f"for following, ended in zip({[*order[1:], 3]}, asyncio.as_completed({steps})):",
            "    out.append((await ended).removeprefix(prefix))",
            "    turns[following].set()",
        ]

    def waits(self, n, *_):
        call = f'run.call(f"call{n}", part.part(f"{{prefix}}{n}", {self.place()}))'
        return [f'out.append(await asyncio.gather({self.signal(n, True)}, {call}, run.sleep(f"nap{n}", 0.005)))']

    def loser(self, n, *_):
        slow = [f'run.step(f"slow{n}", in_turn, f"{{prefix}}{n}", asyncio.Event())', f'run.sleep(f"slow{n}", 3600)']
        quick = self.signal(n, self.dice.random() < 0.5)
        return [
            f"both = [asyncio.ensure_future(each) for each in ({self.dice.choice(slow)}, {quick})]",
            "done, pending = await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)",
            "out.append([each in done for each in both])",
            "both[0].cancel()",
        ]


def source_of(seed):
    return _Writer(seed).source()


@cache
def function_of(seed):
    names = dict(globals())
    exec(compile(source_of(seed), f"<workflow {seed}>", "exec"), names)
    return names["flow"]


class _Plain:
    """What the methods of `current_run()` mean, with no ledger."""

    def __init__(self, tries=1):
        self.tries, self.writes = tries, 0

    def using(self, *, tries, backoff):
        return type(self)(tries)

    def step(self, _name, function, *arguments):
        for left in reversed(range(self.tries)):
            try:
                return function(*arguments)
            except Exception:
                if not left:
                    raise
        return None

    def commit(self, _name, _function, label):
        self.writes += 1
        return label

    def gather(self, _name, parts, allow_failures):
        return [self._result(each) for each in parts]

    def call(self, name, given):
        if isinstance(result := self._result(given), RunFailed):
            raise PartsFailed(name, [result])
        return result

    def sleep(self, _name, seconds):
        return asyncio.sleep(seconds) if seconds > 1 else None

    def wait_for(self, name, timeout=None):
        return signal_for(name)

    def wait_for_any(self, _name, names):
        return next((each, signal_for(each)) for each in names if signal_for(each))

    def _result(self, arguments):
        try:
            return part(*arguments)
        except Permanent as error:
            return RunFailed(0, "Permanent", str(error))


class _Awaited:
    def __init__(self, plain):
        self.plain = plain

    def using(self, **options):
        return _Awaited(self.plain.using(**options))

    def __getattr__(self, name):
        async def method(*arguments, **options):
            value = getattr(self.plain, name)(*arguments, **options)
            return await value if inspect.isawaitable(value) else value

        return method


def calls_of(prefix):
    return Counter({label.removeprefix(prefix): n for label, n in calls.items() if label.startswith(prefix)})


@cache
def expected_of(seed):
    """The plain function's result, its calls by label, and how many writes it makes."""
    function, plain, prefix = function_of(seed), _Plain(), f"plain {seed}:"
    parts = SimpleNamespace(part=lambda *arguments: arguments)
    is_async = inspect.iscoroutinefunction(function)
    result = asyncio.run(function(_Awaited(plain), parts, prefix)) if is_async else function(plain, parts, prefix)
    return result, calls_of(prefix), plain.writes
