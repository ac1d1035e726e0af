"""One shop in each framework, behind one interface. Its code is async, and the sync ones just step through it."""

import asyncio
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import wraps

import httpx
from flask import Flask
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy import NullPool, func, make_url, select, text
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from starlette.applications import Starlette
from starlette.routing import Mount

import taskflow.asgi
import taskflow.flask
from taskflow import asend_signal, current_run, job, send_signal
from taskflow.database import engine, reading
from tests.support.async_shop import Base, Order, as_async
from tests.support.django_project import database_of, in_this_process


class Shop:
    #: What `may_operate` answers.
    answer = False

    def orders(self):
        with reading() as db:
            return db.scalar(text(f"SELECT count(*) FROM {self.table}"))

    def job(self, function, **options):
        return job(function.__name__, **options)(wraps(function)(lambda: step_through(function())))

    async def dispatch(self, job, **options):
        return job.using(**options).dispatch()

    async def signal(self, run_id, name):
        return send_signal(run_id, name)


class InFlask(Shop):
    table = Order.__tablename__

    @contextmanager
    def serving(self, url):
        Base.metadata.create_all(engine())
        self.app, self.db = Flask("shop"), SQLAlchemy()
        self.app.config.update(SQLALCHEMY_DATABASE_URI=url, SECRET_KEY="its own")
        self.db.init_app(self.app)
        host = taskflow.flask.TaskFlow(self.app, self.db, may_operate=lambda: self.answer)
        yield self
        host.engine.dispose()

    def request(self, view):
        with self.app.test_request_context():
            return step_through(view())

    def dashboard_status(self):
        return self.app.test_client().get("/ops/runs").status_code

    async def read(self):
        self.db.session.scalar(select(func.count(Order.id)))

    async def add_and_forget(self):
        self.db.session.add(Order())

    @asynccontextmanager
    async def adding(self):
        self.db.session.add(Order())
        try:
            yield
        except Exception:
            self.db.session.rollback()
            raise
        self.db.session.commit()

    async def add_while_completing(self):
        with current_run().completing():
            self.db.session.add(Order())


class InDjango(Shop):
    table = "django_shop_order"

    @contextmanager
    def serving(self, url):
        chosen = {"ROOT_URLCONF": "taskflow.django.urls", "ALLOWED_HOSTS": ["*"]}
        with in_this_process(database_of(url), TASKFLOW_MAY_OPERATE=lambda _: self.answer, **chosen) as self.models:
            yield self

    def request(self, view):
        return step_through(view())

    def dashboard_status(self):
        from django.test import Client

        return Client().get("/runs").status_code

    async def read(self):
        self.models.Order.objects.count()

    async def add_and_forget(self):
        from django.db import transaction

        transaction.set_autocommit(False)
        self.models.Order.objects.create()

    @asynccontextmanager
    async def adding(self):
        from django.db import transaction

        with transaction.atomic():
            self.models.Order.objects.create()
            yield

    async def add_while_completing(self):
        with current_run().completing():
            self.models.Order.objects.create()


class InAsgi(Shop):
    table = Order.__tablename__

    @contextmanager
    def serving(self, url):
        Base.metadata.create_all(engine())
        url = make_url(url)
        driver = "aiosqlite" if url.get_backend_name() == "sqlite" else "asyncpg"
        theirs = create_async_engine(as_async(url, driver), poolclass=NullPool)
        self.sessions, self.open = async_sessionmaker(theirs), []
        self.host = taskflow.asgi.TaskFlow(theirs, may_operate=lambda _: self.answer)
        yield self

    def request(self, view):
        async def closing():
            try:
                return await view()
            finally:
                for each in self.open:
                    await each.close()

        return asyncio.run(closing())

    def dashboard_status(self):
        transport = httpx.ASGITransport(Starlette(routes=[Mount("/ops", self.host.dashboard)]))
        return asyncio.run(httpx.AsyncClient(transport=transport).get("http://shop/ops/runs")).status_code

    def job(self, function, **options):
        return job(function.__name__, **options)(function)

    async def dispatch(self, job, **options):
        return await job.using(**options).adispatch()

    async def signal(self, run_id, name):
        return await asend_signal(run_id, name)

    async def read(self):
        self.open.append(session := self.sessions())
        await session.scalar(select(func.count(Order.id)))

    async def add_and_forget(self):
        async with self.sessions() as session:
            session.add(Order())

    @asynccontextmanager
    async def adding(self):
        async with self.sessions.begin() as session:
            session.add(Order())
            yield

    async def add_while_completing(self):
        async with self.sessions() as session, current_run().completing(session):
            session.add(Order())


def step_through(coroutine):
    with suppress(StopIteration):
        coroutine.send(None)
        raise AssertionError("It has really awaited something.")
