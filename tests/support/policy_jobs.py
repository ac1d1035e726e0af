"""Jobs with policies, for real workers."""

from sqlalchemy import text

from taskflow import Limit, current_run, job
from tests.support.jobs import hold, note

CRM = Limit("crm", concurrency=2)


def _at_the_crm(items: list[int]) -> None:
    note("crm", items)
    hold("crm")
    with current_run().completing() as db:
        db.execute(text("INSERT INTO effects VALUES (:item, 0)"), [{"item": each} for each in items])


@job("test:apply", order_key="account", limits=[CRM], backoff=0)
def apply(account: int, number: int) -> None:
    _at_the_crm([number])


@job("test:index", batch=3, batch_wait=3600, limits=[CRM], backoff=0)
def index(items: list[int]) -> None:
    _at_the_crm(items)
