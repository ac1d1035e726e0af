import pytest


@pytest.fixture(params=["database", "redis"])
def driver(request, database):
    return request.getfixturevalue("redis") if request.param == "redis" else None
