"""The model of an async app, and the drivers that it may have."""

import pytest
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

ON_POSTGRESQL = [pytest.param(each, marks=pytest.mark.processes) for each in ("asyncpg", "psycopg")]
on_postgresql = pytest.mark.parametrize("driver", ON_POSTGRESQL, indirect=True)
on_asyncpg = pytest.mark.parametrize("driver", ON_POSTGRESQL[:1], indirect=True)
on_sqlite = pytest.mark.parametrize("driver", ["aiosqlite"], indirect=True)


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"

    id: Mapped[int] = mapped_column(primary_key=True)
    shipped: Mapped[int] = mapped_column(default=0)


def as_async(url, driver):
    return url.set(drivername=f"{url.get_backend_name()}+{driver}", query={})
