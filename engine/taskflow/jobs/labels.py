"""A run's tags and its `unique` or `debounce` key. Their stored form depends on which secrets the run has."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from taskflow.base import options
from taskflow.base.masking import secrets_among
from taskflow.base.stored_values import secrets_in
from taskflow.hosting.concealing import concealed, digest_keys, holds_a_secret, stored_tag
from taskflow.hosting.logs import printable
from taskflow.jobs.attempt import running_attempt
from taskflow.jobs.values.key_text import key_text


class RunKey:
    """Spelled as it is given, since the caller may change the object before it dispatches."""

    def __init__(self, option: str, key: object) -> None:
        self._field = f"{option}_key"
        self._texts = [(each, options.key(option, key_text(key, digest_key=each))) for each in digest_keys()]
        self._secrets = secrets_among({"": key})

    def fields(self, secrets: Collection[str]) -> dict[str, Any]:
        """Whether it holds a secret may differ between two dispatches, so each form also names the other."""
        plain = [text for _, text in self._texts]
        digests = [concealed(text, key) for key, text in self._texts]
        stored = digests[0] if holds_a_secret(plain[0], [*self._secrets, *secrets]) else plain[0]
        rotating = len(self._texts) > 1 and (stored != plain[0] or plain[0] != plain[1])
        others = tuple(sorted({*plain, *digests} - {stored}))
        return {self._field: stored, "other_spellings": others, "key_lock": min(digests) if rotating else None}


@dataclass(frozen=True)
class Labels:
    """Those that `using` was given."""

    tags: tuple[str, ...] = ()
    key: RunKey | None = None

    def fields(self, tagged: Collection[str], arguments: Mapping[str, Any], dumped: str) -> dict[str, Any]:
        """As fields of a `Request`. `tagged` are the parameters that the job's own tags name."""
        # The one has the defaults. The other knows a plain text that was given for a parameter of a secret type.
        secrets = secrets_among(arguments) + secrets_in(dumped)
        if dispatcher := running_attempt():
            secrets += dispatcher.secrets()
        tags = [*(printable(f"{name}:{key_text(arguments[name])}") for name in tagged), *self.tags]
        stored = tuple(stored_tag(tag, secrets)[: options.MAX_KEY] for tag in tags)
        return {"tags": stored, **(self.key.fields(secrets) if self.key else {})}
