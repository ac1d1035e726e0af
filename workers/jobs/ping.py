from shared.operations.webhooks import request
from shared.queue import Skip, job
from shared.settings import settings


@job("monitor:ping", timeout=30)
def ping() -> None:
    """Request HEARTBEAT_URL, which shows that a beat, the database and a worker are all alive."""
    if not (url := settings().heartbeat_url):
        raise Skip("HEARTBEAT_URL is not set.")
    request(url)
