"""Finding known secrets in a text, which may have escaped them or cut them short."""

import html
import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

#: A shorter secret would match anywhere.
LEAST_LENGTH = 4
#: So would a shorter piece of one, or a shorter number among other digits.
_LEAST_PIECE = 8
#: How many escapes may lie over one another, as in the repr of JSON that holds a URL.
_LAYERS = 3
#: Where a text may have been cut: by an ellipsis, at a line's end, or as `PartsFailed` quotes the next part.
_CUT = re.compile(r"\.\.\.|…|$| Run \d+ is ", re.MULTILINE)
_AFTER_A_CUT = re.compile(rf"(?:\.\.\.|…|^)([^\s'\"]{{{_LEAST_PIECE},}})", re.MULTILINE)
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "b": "\b", "f": "\f"}

Span = tuple[int, int]
#: From a place in an unescaped text to the same place in the original.
Origin = Callable[[int], int]


class Quotations:
    """The time that a search takes follows the text's length, however many secrets there are."""

    def __init__(self, secrets: Iterable[str]) -> None:
        self._forms = {form for secret in secrets for form in _forms_of(secret) if len(form) >= LEAST_LENGTH}
        self._lengths: dict[str, set[int]] = defaultdict(set)
        for form in self._forms:
            self._lengths[form[:LEAST_LENGTH]].add(len(form))
        self._in_order, self._backwards = sorted(self._forms), sorted(form[::-1] for form in self._forms)

    def spans(self, text: str) -> list[Span]:
        """In order. They may overlap."""
        readings = _readings(text) if self._forms and len(text) >= LEAST_LENGTH else {}
        return sorted({(at(start), at(end)) for each, at in readings.items() for start, end in self._found_in(each)})

    def _found_in(self, text: str) -> Iterator[Span]:
        cut = -1
        for start in [at for at in range(len(text)) if text[at : at + LEAST_LENGTH] in self._lengths]:
            lengths = self._lengths[text[start : start + LEAST_LENGTH]]
            for end in (start + length for length in lengths):
                if end <= len(text) and text[start:end] in self._forms and not _is_in_a_number(text, start, end):
                    yield start, end
            if cut <= start:
                cut = next(_CUT.finditer(text, start + 1)).start()
            if _LEAST_PIECE <= cut - start < max(lengths) and _begins_one(text[start:cut], self._in_order):
                yield start, cut
        yield from (rest.span(1) for rest in _AFTER_A_CUT.finditer(text) if _begins_one(rest[1][::-1], self._backwards))


def text_of(data: bytes) -> str:
    """As a program would print them."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return repr(data)[2:-1]


def _forms_of(secret: str) -> Iterator[str]:
    """Those that no unescaping gives back."""
    yield from (secret, secret.strip(), secret.replace(" ", "+"))
    if "'" in secret:
        yield from (secret.replace("'", quoted) for quoted in ("''", "'\"'\"'", "'\\''"))
    if "\n" in secret:
        yield from (line for line in map(str.strip, secret.splitlines()) if len(line) >= _LEAST_PIECE)


def _is_in_a_number(text: str, start: int, end: int) -> bool:
    beside = text[start - 1 : start].isdigit() or text[end : end + 1].isdigit()
    return beside and end - start < _LEAST_PIECE and text[start:end].isdigit()


def _begins_one(piece: str, in_order: list[str]) -> bool:
    place = bisect_left(in_order, piece)
    return place < len(in_order) and in_order[place].startswith(piece)


def _from_bytes(escaped: str) -> str:
    data = bytes.fromhex(re.sub(r"%|\\x", "", escaped))
    with suppress(UnicodeDecodeError):
        return data.decode()
    return data.decode("latin-1")


def _from_backslash(escaped: str) -> str:
    if len(escaped) == 2:
        return _CONTROLS.get(escaped[1], escaped[1])
    if escaped[1] == "x":
        return _from_bytes(escaped)
    return bytes.fromhex(escaped[2:].replace("\\u", "")).decode(
        "utf-16-be" if escaped[1] == "u" else "utf-32-be", "replace"
    )


def _character(mark: str) -> str:
    """The bytes of one character in UTF-8, or else one byte."""
    more = f"(?:{mark}(?i:[89ab][0-9a-f]))"
    return f"{mark}(?i:[c-f][0-9a-f]){more}{{1,3}}|{mark}(?i:[0-9a-f]{{2}})"


# Each is undone apart from the others, since a secret may hold what looks like an escape of another kind.
_ESCAPES: list[tuple[re.Pattern[str], Callable[[str], str]]] = [
    (
        re.compile(
            _character(r"\\x")
            + r"|\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:[0-9a-f]{4})|\\u(?i:[0-9a-f]{4})|\\U(?i:[0-9a-f]{8})|\\[\W_nrtbf]"
        ),
        _from_backslash,
    ),
    (re.compile(_character("%")), _from_bytes),
    (re.compile(r"&(?:amp|lt|gt|quot|apos|#[0-9]{1,7}|#x[0-9a-fA-F]{1,6});"), html.unescape),
]


def _readings(text: str) -> dict[str, Origin]:
    """The text, and what it may have been before it was escaped."""
    found: dict[str, Origin] = {text: int}
    layer = [text]
    for _ in range(_LAYERS):
        outer, layer = layer, []
        for each in outer:
            for pattern, undo in (escape for escape in _ESCAPES if escape[0].search(each)):
                plain, origin = _unescaped(each, pattern, undo, found[each])
                if plain not in found:
                    found[plain] = origin
                    layer.append(plain)
    return found


def _unescaped(text: str, pattern: re.Pattern[str], undo: Callable[[str], str], outer: Origin) -> tuple[str, Origin]:
    #: From each of these places in the result on, it is shorter than the text by so much.
    places, shifts = [0], [0]

    def undone(escape: re.Match[str]) -> str:
        plain = undo(escape[0])
        shifts.append(shifts[-1] + len(escape[0]) - len(plain))
        places.append(escape.end() - shifts[-1])
        return plain

    return pattern.sub(undone, text), lambda place: outer(place + shifts[bisect_right(places, place) - 1])
