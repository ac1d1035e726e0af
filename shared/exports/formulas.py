"""Keeping a spreadsheet from running a CSV's text as a formula.

A reader that expects another separator ignores the file's quotes, so a cell may start after any separator and on any
line. That is why this works on the written rows, and not on their values.
"""

import re

#: A cell that starts with one of these is a formula.
_SIGNS = [sign.encode() for sign in "=+-@＝＋－＠"]
_SEPARATORS = b",;\t\r\n"
#: A reader may drop these from the start of a cell.
_PADDING = b' "'

_BEFORE_A_FORMULA = re.compile(b"[%b][%b]*(?=%b)" % (_SEPARATORS, _PADDING, b"|".join(map(re.escape, _SIGNS))))
_SKETCH = bytes.maketrans(_SEPARATORS + bytes(sign[0] for sign in _SIGNS), b"," * len(_SEPARATORS) + b"=" * len(_SIGNS))


def defused(rows: bytes) -> bytes:
    """Whole rows, with an apostrophe before each sign that could start a cell."""
    lines = b"\n" + rows
    # Several times quicker than the pattern, and most rows need no more. `in` takes three times as long as `rfind`.
    if lines.translate(_SKETCH, _PADDING).rfind(b",=") < 0:
        return rows
    return _BEFORE_A_FORMULA.sub(rb"\g<0>'", lines)[1:]
