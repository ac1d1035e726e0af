import asyncio
import threading

import pytest

from taskflow.base.threads import Threads


def test_calls_in_turn_share_one_thread_and_get_their_errors():
    async def main():
        threads = Threads("test", 4)
        with pytest.raises(ZeroDivisionError):
            await threads.submit(lambda: 1 / 0)
        with pytest.raises(RuntimeError, match="StopIteration"):
            await threads.submit(iter([]).__next__)
        return {await threads.submit(threading.get_ident) for _ in range(50)}

    assert len(asyncio.run(main())) == 1


def test_calls_beyond_its_threads_wait_in_order_and_a_cancelled_one_is_never_made():
    called, go_on = [], threading.Event()

    async def main():
        threads = Threads("test", 1)
        first = threads.submit(go_on.wait)
        waiting = [threads.submit(lambda number=number: called.append(number)) for number in range(3)]
        waiting.pop(1).cancel()
        go_on.set()
        await asyncio.gather(first, *waiting)

    asyncio.run(main())
    assert called == [0, 2]
