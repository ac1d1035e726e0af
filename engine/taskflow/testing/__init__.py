"""Testing an app's jobs: with pytest's fixture `ledger`, or with `LedgerMixin` in unittest and Django."""

from taskflow.testing.cases import LedgerMixin as LedgerMixin
from taskflow.testing.ledger import Ledger as Ledger
from taskflow.testing.ledger import fresh_ledger as fresh_ledger
from taskflow.testing.safeguards import keep_tests_apart as keep_tests_apart
