import os

from celery import Celery

from benchmarks import work

app = Celery(broker=os.environ["REDIS_URL"])
app.conf.task_ignore_result = True


@app.task(name="noop")
def noop(number: int) -> None:
    pass


mark = app.task(name="mark")(work.mark)
note_start = app.task(name="note_start")(work.note_start)
