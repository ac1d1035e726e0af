"""What load balancers and Prometheus ask."""

from apiflask import APIBlueprint
from flask import Response

from api.errors import Problem, retry_after
from api.ops.access import operator
from shared.migrations import is_behind
from shared.users.tokens import API, METRICS
from taskflow.dashboard import exposition
from taskflow.monitoring import METRICS_CONTENT_TYPE

blueprint = APIBlueprint("health", __name__, enable_openapi=False)


@blueprint.get("/healthz")
def alive() -> dict[str, str]:
    return {"status": "ok"}


@blueprint.get("/readyz")
def ready() -> dict[str, str]:
    """Redis is not asked: the API does all its work without it."""
    if is_behind():
        raise Problem(503, "The database has migrations pending.", retry_after(5))
    return {"status": "ok"}


@blueprint.get("/metrics")
def metrics() -> Response:
    operator(scopes=(API, METRICS))
    return Response(exposition(), content_type=METRICS_CONTENT_TYPE)
