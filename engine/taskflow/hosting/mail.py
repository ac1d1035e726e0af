"""The mail that the engine asks its host to send. `subject` and `text` are all that a host needs of it."""

from dataclasses import dataclass
from datetime import datetime

from taskflow.clock import iso
from taskflow.hosting.extension import Finding


@dataclass(frozen=True)
class Alert:
    finding: Finding
    since: datetime
    recovered: bool
    link: str

    @property
    def subject(self) -> str:
        return f"[TaskFlow] {'Recovered' if self.recovered else 'Alert'}: {self.finding.title}"

    @property
    def text(self) -> str:
        began = f"It began at {iso(self.since)}"
        if self.recovered:
            return f"This is over. {began}: {self.finding.cause}\n\n{self.link}"
        promise = "You will be told if it spreads, and when it is over."
        return f"{self.finding.cause}\n\n{self.finding.remedy}\n\n{began}. {promise}\n\n{self.link}"


@dataclass(frozen=True)
class OutputMail:
    """What `email_output_to` sends."""

    entry: str
    run_id: int
    state: str
    reason: str
    output: str
    link: str

    @property
    def subject(self) -> str:
        return f"Scheduled run {self.state}: {self.entry}"

    @property
    def text(self) -> str:
        printed = self.output or "It printed nothing."
        return f"Run {self.run_id} of {self.entry} is {self.state}. {self.reason}\n\n{printed}"


EngineMail = Alert | OutputMail
