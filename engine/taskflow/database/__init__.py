"""Connections and transactions."""

from taskflow.base.deadlines import Deadline as Deadline
from taskflow.database.commit_actions import after_commit as after_commit
from taskflow.database.errors import OUTAGES as OUTAGES
from taskflow.database.errors import cause_of as cause_of
from taskflow.database.errors import outlast_outage as outlast_outage
from taskflow.database.local_settings import long_transactions as long_transactions
from taskflow.database.local_settings import set_local as set_local
from taskflow.database.pools import engine as engine
from taskflow.database.pools import on_postgresql as on_postgresql
from taskflow.database.transactions import in_a_transaction as in_a_transaction
from taskflow.database.transactions import lock as lock
from taskflow.database.transactions import open_transaction as open_transaction
from taskflow.database.transactions import reading as reading
from taskflow.database.transactions import transaction as transaction
from taskflow.database.transactions import try_lock as try_lock
from taskflow.database.transactions import upsert as upsert
