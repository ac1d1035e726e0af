"""Masking the passwords in a URL, a command line, or text that quotes one.

Stored entry names are masked with this, so a change here renames entries. Masking twice changes nothing more.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import pairwise

MASK = "***"

# One word for the shell, with its quotes. A quote that is never closed takes the rest of the line.
# The bounds here and below keep a long text from costing quadratic time.
_WORD = r"""(?:(?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|[^\s'"\\;]++|;(?=\S)){1,64}+|['"].*+)"""
_START = r"(?<![\w.-])"
_OPTION = r"(?<![^\s'\"])"
_NAME = r"(?=[\w.-]{0,80}?(?i:pass|pw|secret|token|key|auth|cookie|cred))(?P<name>[\w.-]{2,80}+)"
_QUOTED_REST = r"(?P<secret>(?:(?!(?P=quote))[^\\\n]|\\.)+)(?P=quote)"
_VALUE = rf"(?P<secret>(?![-|&<>]\S{{0,80}}\s){_WORD})"
_USER = r"(?!\+)[\w.@+%\\-]{0,256}+:(?!//)"
_LOGIN = rf"(?P<quote>['\"])?{_USER}(?P<secret>(?(quote)(?:(?!(?P=quote)).)+|{_WORD}))"
_USER_OPTION = r"(?:-[a-zA-Z]{0,5}[uU] ?|--(?:proxy-)?user[ =])"


def _after(programs: str, option: str, value: str = _VALUE) -> str:
    """An option and its value, in a command of one of these programs."""
    program = rf"{_START}(?:{programs})(?=\s)"
    # The search ends with the command, or where the next search begins, so no text is searched twice.
    quoted = "|".join(rf"{quote}(?:(?!{program})[^{quote}\n])*{quote}" for quote in "'\"")
    return rf"{program}(?>{quoted}|\\\W|(?!{program}|&[&\s])[^\n;|])*?\s{option}{value}"


#: Each finds a `secret`, or else ends before the word that is one. If it finds a `name`, that must be a password's.
#: They stand under something that the text must hold, in lower case, so that most lines meet few of them.
_SOURCES = {
    "@": (
        # Up to the last @ before the query, since a password that nobody has percent-encoded may hold @ / : # and ?.
        # Digits are a port if a web address's path, or any query, follows them.
        r"://(?>(?P<web>(?<=http://)|(?<=https://))|)[^\s:/\[]{0,256}+:(?!\d{1,5}(?(web)[/?#]|[\w/-]{0,80}\?\w{1,80}=))"
        r"(?P<secret>\S{1,1000}?)@(?=[^\s@]{0,1000}+(?!@)|[\w.:-]{1,256}+/[^\s@?]{0,256}+\?\w{1,80}=)",
        r"://(?P<secret>[\w-]{20,256})@",
        _after(r"curl|wget|https?|xh", rf"['\"]?{_USER}", r"(?P<secret>\S{1,256})@"),
    ),
    "@(?:tcp|unix)": (rf"{_START}\w{{1,80}}:(?P<secret>\S{{1,256}})@(?:tcp|unix)\(",),
    "pass|pw|secret|token|key|auth|cookie|cred": (
        # NAME=value, --name=value, and the same in a query or a connection string.
        rf"{_START}{_NAME}=(?!\"?\$\()",
        rf"(?<!-c )(?P<quote>['\"]){_NAME}=(?!\*\*\*|\$[A-Z({{]){_QUOTED_REST}",
        rf"{_OPTION}(?=-){_NAME}[ \t]++(?!--|[|&<>]+\s|\"?\$\()",
        rf"['\"]{_NAME}\\?['\"]: ?(?P<quote>\\?['\"])(?P<secret>(?:\\.|[^\\\n])+?)(?P=quote)",
        rf"(?:-H|--header)[ =]?(?P<quote>['\"]){_NAME}: *{_QUOTED_REST}",
    ),
    "key=": (r"[?&]key=(?P<secret>[^\s&'\"]+)",),
    "authorization:": (r"(?i:authorization: *(?:basic|bearer|token) +)(?P<secret>[^\s'\"]+)",),
    "pass|identified": (
        rf"{_START}(?i:password)(?: += *|= +)(?P<secret>'[^'\n]*'|[^\s'\"=]+)",
        # SQL, whose quotes may be escaped for the shell.
        rf"{_START}(?i:password|identified (?:with \w+ )?by) +(?P<quote>'\\''|\\?['\"])"
        r"(?P<secret>(?:(?P=quote){2}|(?!(?P=quote)).)++)(?P=quote)",
        rf"{_OPTION}pass:(?P<secret>{_WORD})",
        _after(r"mysqladmin|mariadb-admin", "password +"),
    ),
    r"-(?<![^\s'\"]-)": (
        # -u user:password. The first half passes over a user and a group, or a host and a path.
        _after(r"docker|podman|nerdctl|docker-compose|rsync", _USER_OPTION, "")
        + rf"|{_OPTION}{_USER_OPTION}(?!\d+:\d+(?!\S)){_LOGIN}",
        _after(r"curl|https?|xh", rf"(?:{_USER_OPTION}|-a ?)", _LOGIN),
        # -pSECRET, unless it reads as a port, a few flags, or a word that is itself an option.
        rf"{_OPTION}-p(?!(?:[a-zA-Z]{{1,3}}|[a-z_:.-]{{1,80}}|\d{{1,5}}(?::\d+)*|rint0|bkdf2)['\",.]*(?!\S))"
        rf"(?![a-z_.-]{{1,80}}=)(?P<secret>(?=\S){_WORD})",
        # Letters that mean a password only to some programs.
        _after(r"mysql\w*|mariadb[\w-]*|7z[ar]?|(?:un)?rar", "-p"),
        _after(r"sshpass|mongo\w*|cypher-shell|cqlsh|rabbitmqadmin", "-p *"),
        _after(r"(?:docker|podman|helm registry|az|oc) login", "-p *"),
        _after(r"(?:redis|valkey)-cli", "-a +"),
        _after(r"sqlcmd|bcp|(?:un)?zip|mosquitto_\w+|ipmitool", "-P *"),
        _after(r"ldap\w+", "-w *"),
        _after(r"openssl", "-k +"),
        _after(r"lftp", r"-u +[^\s,]+,"),
        _after(r"smbclient", r"-U *[^\s%]+%"),
    ),
    "sqlplus|expdp|impdp|rman": (rf"{_START}(?:sqlplus|expdp|impdp|rman target)(?: -\w+)* \w+/(?P<secret>[^\s@]+)",),
    "-stdin|sudo|chpasswd": (
        rf"{_START}(?:echo|printf)(?: -n| '?%s'?)? (?P<secret>(?>{_WORD}))"
        r" ?\|[^|\n]{0,200}?(?:-stdin|sudo -S|chpasswd)",
    ),
}
_PATTERNS = [(re.compile(sign), [re.compile(each) for each in sources]) for sign, sources in _SOURCES.items()]
_ANY_SIGN = re.compile("|".join(_SOURCES))
_NEXT_WORD = re.compile(rf"(?P<secret>{_WORD})")
_PASSWORD_WORD = re.compile(
    r"pw|auth|authorization|cookie|credentials?|creds|.*(?:password|passwd|passphrase|pwd|secret|token)"
    r"|(?!(?:by|com|encom|sur|tres|over|under|multi|low|high|band)pass).*pass"
    r"|.*(?:api|app|secret|access|private|auth|master|license|signing|encryption)key"
)
#: Keys that find or order data. Any other kind may open something.
_PLAIN_KEYS = {"cache", "partition", "sort", "primary", "foreign", "unique", "shard", "routing", "object", "public"}
#: A name that ends so says where a password is, and one that starts with "no" that there is none.
_ABOUT_ONE = {"file", "path", "dir", "stdin", "fd", "command", "cmd", "env", "id", "url", "type", "days", "ttl"}
_NO_SECRET = re.compile(r"""["']?\*\*\*\W*|"?\$(?:[A-Z_][A-Z0-9_]*|\{\w+\}|\(.*)"?|''|""|(?i:true|false)""")


def redact(text: str, *, passwords: Iterable[str] = ()) -> str:
    """The text with each password as ***. `passwords` are masked too, wherever they stand."""
    text = without(passwords, text)
    return without_spans(_spans(text), text) if _ANY_SIGN.search(text.lower()) else text


def without_spans(spans: Iterable[tuple[int, int]], text: str) -> str:
    """The text with these stretches as ***. Those that overlap become one."""
    parts, position = [], 0
    for start, end in sorted(spans):
        if start >= position:
            parts += [text[position:start], MASK]
        position = max(position, end)
    return "".join([*parts, text[position:]])


def without(passwords: Iterable[str], text: str) -> str:
    """The text with just these as ***."""
    for password in sorted(passwords, key=len, reverse=True):
        text = text.replace(password, MASK)
    return text


def passwords_in(line: str) -> set[str]:
    """As a program may print them. The shortest are left out, since they would match anywhere."""
    words = [line[start:end] for start, end in _spans(line)]
    unquoted = [re.sub(r"""\\(.)|['"]""", r"\1", word) for word in words]
    return {each for each in (*words, *unquoted, *(word.strip("'\"") for word in words)) if len(each) >= 4}


def _spans(text: str) -> Iterator[tuple[int, int]]:
    lower = text.lower()
    for pattern in (each for sign, patterns in _PATTERNS if sign.search(lower) for each in patterns):
        groups, end = pattern.groupindex, 0
        for found in pattern.finditer(text):
            if found.end() < end or ("name" in groups and not names_a_password(found["name"])):
                continue
            value = found if "secret" in groups else _NEXT_WORD.match(text, found.end())
            if value and value["secret"] and not _NO_SECRET.fullmatch(value["secret"]):
                end = value.end()
                yield value.span("secret")


def names_a_password(name: str) -> bool:
    words = re.findall(r"[a-z]+", name.lower())
    if not words or words[0] in ("no", "ask", "skip") or words[-1] in _ABOUT_ONE:
        return False
    # Alone, --key is as often a field or a file.
    is_key = name == "KEY" or any(word == "key" and kind not in _PLAIN_KEYS for kind, word in pairwise(words))
    return is_key or any(map(_PASSWORD_WORD.fullmatch, words))
