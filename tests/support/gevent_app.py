"""Someone's Flask app that begins as Flask-SocketIO's do, installs uvloop and holds many files. It serves itself."""

# ruff: noqa: E402
from gevent import monkey

monkey.patch_all()

import asyncio
import os
import sys
import time
from pathlib import Path

import gevent
import uvloop
from flask import Flask
from gevent.pool import Pool
from gevent.pywsgi import WSGIServer
from sqlalchemy import create_engine

from taskflow import current_run, job
from taskflow.flask import TaskFlow
from taskflow.schedule import schedule

asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())
FILES = [os.open(os.devnull, os.O_RDONLY) for _ in range(1100)]
app = Flask(__name__)
TaskFlow(app, create_engine(os.environ["SHOP_DATABASE"]))
schedule.exec("echo from a shell").name("shell").every_second()


@job("nap")
def nap() -> None:
    time.sleep(0.01)


@job("greenlets")
def greenlets() -> None:
    print(sum(Pool(5).map(lambda number: gevent.sleep(0.01) or number, range(10))))


@job("programs")
async def programs() -> None:
    async def echo() -> str:
        child = await asyncio.create_subprocess_exec("echo", "child", stdout=asyncio.subprocess.PIPE)
        return (await child.communicate())[0].decode().strip()

    print(await current_run().step("echo", echo), await asyncio.to_thread(str.upper, "thread"))


def spin() -> None:
    while True:
        time.sleep(0.01)


@job("endless", tries=2)
def endless() -> None:
    Path(f"began-{current_run().id}").touch()
    spin()


@job("late", timeout=0.3, tries=1)
def late() -> None:
    spin()


@job("late-task", timeout=0.3, tries=1)
async def late_task() -> None:
    await asyncio.sleep(60)


@job("late-greenlets", timeout=0.3, tries=1)
def late_greenlets() -> None:
    gevent.joinall([gevent.spawn(spin), gevent.spawn(Path("went-on").touch)])


@app.post("/<name>")
def dispatch(name):
    assert monkey.is_module_patched("socket")
    return str(globals()[name].dispatch())


if __name__ == "__main__":
    WSGIServer(("127.0.0.1", int(sys.argv[1])), app, log=None).serve_forever()
