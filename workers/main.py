"""What `dramatiq workers.main` imports in each worker process."""

import logging

from shared.queue import broker
from workers.lifecycle import Lifecycle
from workers.loading import load_or_exit

load_or_exit()
broker.add_middleware(Lifecycle())

# Dramatiq would log each failure's traceback, which may quote the arguments. The ledger keeps it encrypted.
logging.getLogger("dramatiq.worker.WorkerThread").setLevel(logging.CRITICAL)
