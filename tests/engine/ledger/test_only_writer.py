"""Only `ledger/` writes to `runs`. Elsewhere, a write must name its table, so that this can see which one it is."""

import ast
import re
from importlib import import_module
from operator import attrgetter

import pytest

from taskflow.ledger.tables import runs
from tests.support.site import ROOT

FOLDERS = ("engine/taskflow", "api", "beat", "cli", "shared", "workers")
#: A migration changes the table as it was in its day, which the ledger no longer knows.
EXEMPT = ("taskflow.ledger.", "taskflow.migrations.versions.", "shared.migrations.")
#: These write to the table that they are given first, so it is their callers that are checked.
WRITER = re.compile(
    r"sqlalchemy(\.\w+)*\.(insert|update|delete)|taskflow\.database(\.\w+)*\.upsert|shared\.pruning\.delete_in_batches",
    re.IGNORECASE,
)
SQL = re.compile(
    r"\b((insert(\s+or\s+\w+)?|replace|merge)\s+into|update|delete\s+from|truncate(\s+table)?|copy)(\s+only)?"
    r"\W+(\w+[.}]\W*)?\w*runs\b",
    re.IGNORECASE,
)


class Writes(ast.NodeVisitor):
    """The lines that write to `runs`, or to a table that cannot be told from it."""

    def __init__(self, source, module):
        self.module, self.imported, self.functions, self.lines = module, {}, [], set()
        self.visit(ast.parse(source))

    def visit_Import(self, node):
        self.imported |= {each.asname or each.name: each.name for each in node.names}

    def visit_ImportFrom(self, node):
        self.imported |= {each.asname or each.name: f"{node.module}.{each.name}" for each in node.names}

    def visit_FunctionDef(self, node):
        if not WRITER.fullmatch(f"{self.module}.{getattr(node, 'name', '')}"):
            self.functions.append(node)
            self.generic_visit(node)
            self.functions.pop()

    visit_AsyncFunctionDef = visit_Lambda = visit_FunctionDef

    def visit_Call(self, node):
        if self.is_writer(node.func):
            self.check_table(node.args[0] if node.args else node)
            return
        # A table's methods of these names take no arguments, unlike a list's or a dict's.
        if getattr(node.func, "attr", None) in ("insert", "update", "delete") and not (node.args or node.keywords):
            self.check_table(node.func.value)
        self.generic_visit(node)

    def visit_Name(self, node):
        """A writer that is passed on could be given any table. Its class is only an annotation here."""
        if self.is_writer(node) and ast.unparse(node).islower():
            self.lines.add(node.lineno)
        self.generic_visit(node)

    visit_Attribute = visit_Name

    def visit_JoinedStr(self, node):
        if SQL.search(ast.unparse(node).replace(r"\n", " ")):
            self.lines.add(node.lineno)
        self.generic_visit(node)

    visit_BinOp = visit_Constant = visit_JoinedStr

    def is_writer(self, node):
        first, dot, rest = ast.unparse(node).partition(".")
        return WRITER.fullmatch(self.imported.get(first, first) + dot + rest)

    def check_table(self, node):
        name = ast.unparse(node)
        try:
            table = attrgetter(name)(import_module(self.module))
        except AttributeError:
            table = runs
        table = getattr(table, "__table__", table)
        is_local = any(name.partition(".")[0] in bound_in(each) for each in self.functions)
        if is_local or getattr(table, "element", table).name == runs.name:  # an alias's element is its table
            self.lines.add(node.lineno)


def bound_in(function):
    names = (each for each in ast.walk(function) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store))
    return {each.id for each in names} | {each.arg for each in ast.walk(function) if isinstance(each, ast.arg)}


def test_only_the_ledger_writes_to_runs():
    paths = sorted(path.relative_to(ROOT) for folder in FOLDERS for path in (ROOT / folder).rglob("*.py"))
    modules = {path: ".".join(path.with_suffix("").parts).removeprefix("engine.") for path in paths}
    found = [
        f"{path}:{line}"
        for path, module in modules.items()
        if not module.startswith(EXEMPT)
        for line in Writes((ROOT / path).read_text(), module.removesuffix(".__init__")).lines
    ]

    assert "taskflow.operations.control" in modules.values()
    assert found == []


@pytest.mark.parametrize(
    "write",
    [
        "from sqlalchemy import update; update(runs)",
        "from sqlalchemy import delete as drop; drop(runs)",
        "import sqlalchemy as sa; sa.insert(runs)",
        "from sqlalchemy import Update; Update(runs)",
        "from sqlalchemy.dialects import postgresql; postgresql.insert(runs)",
        "from sqlalchemy import update; change = update",
        "from sqlalchemy import update; update(runs.alias())",
        "from sqlalchemy import update; update(_part)",
        "from sqlalchemy import update; lambda steps=runs: update(steps)",
        "from taskflow.database import upsert; upsert(runs)",
        "from shared.pruning import delete_in_batches; delete_in_batches(runs, True)",
        "runs.update()",
        "metadata.tables[name].delete()",
        r"text('update\n taskflow_runs set state = 1')",
        "text(f'DELETE FROM {runs.name}')",
        "text(f'INSERT INTO {PREFIX}runs')",
        "text('TRUNCATE ' + runs.name)",
    ],
)
def test_a_write_is_found_however_it_is_spelt(write):
    # That module has `runs`, its alias `_part`, and `steps`.
    assert Writes(write, "taskflow.ledger.waking").lines == {1}


def test_other_tables_may_be_written_and_runs_may_be_read():
    source = "from sqlalchemy import select, update; update(steps); steps.delete(); select(runs); seen.update(runs)"

    assert not Writes(source, "taskflow.ledger.waking").lines
