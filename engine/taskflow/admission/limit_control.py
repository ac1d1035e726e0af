"""What an operator does to a shared limit while workers run: pause it, resume it, or change its terms."""

from sqlalchemy.orm import Session

from taskflow.admission.gates import lock_name
from taskflow.admission.policy import Situation, Terms
from taskflow.base.errors import BadInput, NotFound
from taskflow.database import after_commit, lock
from taskflow.database.schema import db_now
from taskflow.jobs.definition import known_jobs
from taskflow.jobs.policies import Limit
from taskflow.ledger import shared_limits
from taskflow.ledger.limit_runs import recorded_limits, shorten_window, take_back_places
from taskflow.ledger.limit_tables import shared_name
from taskflow.ledger.start_window import outwait_pause
from taskflow.operations.names import suggestion


def with_every_limit(db: Session) -> Situation:
    """Also those that only the workers' code has, whose terms are not known here."""
    situation = Situation(db, known_jobs().values())
    situation.limits = {name: Limit(name) for name in recorded_limits(db)} | situation.limits
    return situation


def known_limit(db: Session, typed: str) -> str:
    name, names = typed.strip().lower(), with_every_limit(db).limits
    if name in names:
        return name
    hint = suggestion(name, names) or " `taskflow limits:list` shows them all."
    raise NotFound(f"No limit is named {name[:80]!r}.{hint}")


def pause_limit(db: Session, name: str) -> bool:
    """False means that it was paused already. Once the commit has returned, no run under it starts."""
    situation = _locked(db, name)
    if changed := not situation.standings[name].paused_at:
        shared_limits.change(db, name, paused_at=db_now())
    _admit_anew(situation, name)
    return changed


def resume_limit(db: Session, name: str) -> bool:
    """It ends postponements too. False means that nothing had stopped it."""
    was_stopped = bool(_locked(db, name).standings[name].paused_at or shared_limits.postponed(db, name))
    shared_limits.change(db, name, paused_at=None)
    shared_limits.end_postponements(db, name)
    return was_stopped


def set_limit(
    db: Session, name: str, *, concurrency: int | None = None, rate: str | None = None, reset: bool = False
) -> Terms:
    """What is not given stays as it is, or with `reset` is the code's again. Returns the terms that now hold."""
    if concurrency is None and rate is None and not reset:
        raise BadInput("Give --concurrency, --rate or --reset.")
    Limit(name, concurrency=concurrency, rate=rate)  # for its checks
    _locked(db, name)
    given = {"concurrency": concurrency, "rate": rate}
    shared_limits.change(db, name, **{term: value for term, value in given.items() if reset or value is not None})
    situation = with_every_limit(db)
    if (terms := situation.terms(name, is_shared=True)).rate:
        shorten_window(db, name, terms.rate.seconds)
    _admit_anew(situation, name)
    return terms


def _locked(db: Session, name: str) -> Situation:
    """No worker admits under it until the commit."""
    lock(db, lock_name(shared_name(name)))
    return with_every_limit(db)


def _admit_anew(situation: Situation, name: str) -> None:
    """Runs that were let in on the old terms would start on them, and hold places under their other limits."""
    take_back_places(situation.db, situation.jobs_under(name))
    after_commit(situation.db, outwait_pause)
