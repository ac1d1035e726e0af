import pytest

from taskflow.ledger.claims import Ending
from tests.support.jobs import quick
from tests.support.ledger import claim, dispatch_with, end


@pytest.fixture
def failed():
    """The id of a run that has failed for good."""
    run_id = dispatch_with(quick, tries=1)
    end(claim(run_id), Ending.FAILED, "No such page.")
    return run_id
