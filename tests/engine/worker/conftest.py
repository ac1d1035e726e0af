import pytest


@pytest.fixture(params=["sqlite", "postgres", "redis"])
def driver(request):
    """The `database` driver on each database, and then Redis with PostgreSQL."""
    if request.param != "sqlite":
        request.getfixturevalue("postgres")
    return request.getfixturevalue("redis") if request.param == "redis" else None
