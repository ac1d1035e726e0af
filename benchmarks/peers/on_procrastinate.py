import os

from procrastinate import App, PsycopgConnector

from benchmarks import work

app = App(connector=PsycopgConnector(conninfo=os.environ["DATABASE_URL"]))


@app.task(name="noop")
async def noop(number: int) -> None:
    pass


mark = app.task(name="mark")(work.mark)
