"""What other code makes of stored values: it reads them whole, or not at all."""

from typing import Any

import pytest

from taskflow import send_signal
from taskflow.jobs.arguments import BadArguments, Misfit
from taskflow.jobs.values.codec import Unstorable
from taskflow.jobs.values.returned import ValueType
from taskflow.monitoring.stored_data import unreadable_steps
from tests.support.ledger import run
from tests.support.releases import DATACLASS, MODEL, NOTE, OTHER, OUTER, Release


@pytest.mark.parametrize("kind", [MODEL, DATACLASS])
@pytest.mark.parametrize("is_pickled", [False, True])
def test_recorded_value_is_read_only_with_each_field_that_it_was_given(kind, is_pickled):
    item = Release("", kind + NOTE).code.Item
    given, left = map(ValueType(Any if is_pickled else item).dump, (item(id=1, note="x"), item(id=1)))
    item = Release("", kind).code.Item
    old = ValueType(Any if is_pickled else item)
    assert old.replay(left).id == 1
    with pytest.raises(Unstorable, match="note"):
        old.replay(given)


def test_value_that_an_earlier_release_recorded_still_opens():
    assert ValueType(Release("", MODEL).code.Item).replay('{"value":{"id":1,"note":"x"}}').id == 1


def test_workflow_whose_step_has_a_new_field_is_held_until_a_worker_that_has_it_looks(parts):
    body = "run = current_run(); it = run.step('make', make); run.wait_for('go'); called.append(it)"
    make = "def make() -> Item: return Item(id=1, note='x')"
    new = Release("", MODEL + NOTE + make, body=body).start(parts)
    run_id = new.ship.dispatch()
    new.work()
    old = Release("", MODEL + make, body=body).start(parts)
    assert "value.note" in next(iter(unreadable_steps()))[0]
    send_signal(run_id, "go")
    assert (old.work(), run(run_id).cause, old.code.called) == ([run_id], "held", [])
    assert (new.work(), new.code.called[0].note) == ([run_id], "x")


@pytest.mark.parametrize(
    ("value", "annotation"),
    [("Order(items={'note': [Item(id=1)]}, note='x')", "Order"), ("Items([Item(id=1)])", "Items")],
)
@pytest.mark.parametrize("extra", ["ignore", "forbid"])
def test_field_at_its_default_is_told_from_others_of_its_name(value, annotation, extra):
    item = f"{MODEL}    model_config = ConfigDict(extra={extra!r})\n"
    outer = OUTER.replace("Box", "Order") + NOTE + "from pydantic import RootModel\nItems = RootModel[list[Item]]"
    new = Release(f"it: {annotation}, note: str", item + NOTE + outer)
    stored = new.ship.signature.dump({"it": eval(value, vars(new.code)), "note": "y"})
    old = Release(f"it: {annotation}, note: str", item + outer)
    assert old.ship.signature.load(stored) == {"it": eval(value, vars(old.code)), "note": "y"}


@pytest.mark.parametrize("mode", ["before", "after"])
def test_validation_error_that_a_validator_raises_is_no_misfit(mode):
    check = f"    @model_validator(mode={mode!r})\n    def check(it): Other(**SETTINGS); return it\nSETTINGS = {{}}"
    release = Release("it: Item, also: Item | None = None", OTHER + MODEL + check)
    with pytest.raises(BadArguments) as raised:
        release.ship.signature.load('{"it":{"id":1}}')
    assert not isinstance(raised.value, Misfit)
    release.code.SETTINGS["id"] = 1
    with pytest.raises(Misfit):
        release.ship.signature.load('{"it":{}}')


def test_value_that_its_own_code_would_not_take_is_refused():
    adding = """    @model_serializer(mode='wrap')
    def write(self, usual): return usual(self) | ({} if 'note' in self.model_fields_set else {'kind': 1})"""
    release = Release("it: Item", "from pydantic import model_serializer\n" + MODEL + NOTE + adding)
    with pytest.raises(BadArguments, match=r"it\.kind"):
        release.ship.signature.dump({"it": release.code.Item(id=1)})


def test_dict_that_resembles_a_model_stays_a_dict_where_the_union_takes_one():
    release, given = Release("it: Item | dict, only: Item", "class Item(BaseModel):\n    id: int = 0"), {"id": 1}
    stored = release.ship.signature.dump({"it": given, "only": given})
    assert release.ship.signature.load(stored) == {"it": given, "only": release.code.Item(id=1)}
    result = ValueType(release.code.Item | dict)
    assert result.load(result.dump(given)) == given
