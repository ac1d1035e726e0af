"""A run in its caller starts a keeper, which is a new Python that a quick job does not outlast.

In the tests' own process, no run gets one. The processes that tests start are left as they are.
"""

from types import SimpleNamespace

from taskflow.hosting import current_host
from taskflow.worker import inline, monitor
from taskflow.worker.keeper.handle import Keeper
from taskflow.worker.keeper.orders import keepers_orders


class _Keeper(Keeper):
    def is_connected(self, wait=0):
        return True

    def _start(self):
        self._process = SimpleNamespace(poll=lambda: None, kill=lambda: None, wait=lambda: None)


def _orders(lease, *, may_kill):
    """Those for an app's own engine are still written, since each way of connecting is a case for them."""
    return keepers_orders(lease, may_kill=may_kill) if current_host().engine else {}


def spare_keepers():
    inline.Keeper, monitor.keepers_orders = _Keeper, _orders
