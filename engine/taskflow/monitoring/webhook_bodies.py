"""An alert in the form that its webhook accepts. It may quote anyone's text, which must not become markup or mention.

A chat tool is known by the path of its URL, which is the same on each of its hosts and through a relay.
"""

import html
import json
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from taskflow.clock import iso
from taskflow.hosting.mail import Alert

Body = dict[str, Any]
_DISCORD = re.compile(r"/api(/v\d+)?/webhooks/\d+/[^/]+(?P<as_slack>/slack)?/?$")
_GOOGLE_CHAT = re.compile(r"/v1/spaces/[^/]+/messages$")
_TEAMS = re.compile(r"/workflows/[^/]+/triggers/[^/]+/paths/invoke/?$")
_DISCORD_CHARACTERS = 2000
_DISCORD_NO_PREVIEWS = 1 << 2
_GOOGLE_CHAT_BYTES = 32_000
#: Teams takes "about 28 KB", with all that the workflow adds around the card.
_TEAMS_BYTES = 16_000
#: Slack may split a longer text into several messages.
_TEXT_CHARACTERS = 4000


def body_for(url: str, alert: Alert) -> Body:
    path = urlsplit(url).path
    if discord := _DISCORD.search(path):
        text = _fitted(alert, _for_discord, lambda text: _utf16_length(text) <= _DISCORD_CHARACTERS)
        if discord["as_slack"]:  # which takes no `allowed_mentions`
            return {"text": text}
        return {"content": text, "allowed_mentions": {"parse": []}, "flags": _DISCORD_NO_PREVIEWS}
    if _GOOGLE_CHAT.search(path):
        # The rest of the message needs less than the margin.
        return _card(alert, _fitted(alert, _as_html, lambda text: len(json.dumps(text)) <= _GOOGLE_CHAT_BYTES - 4000))
    # A flow that someone has built themselves has the same kind of path, and reads the other fields.
    return {
        **(_for_teams(alert) if _TEAMS.search(path) else {}),
        "text": _fitted(alert, _for_slack, lambda text: len(text) <= _TEXT_CHARACTERS),
        "mrkdwn": False,
        "status": "recovered" if alert.recovered else "firing",
        **{name: getattr(alert.finding, name) for name in ("key", "title", "cause", "remedy")},
        "since": iso(alert.since),
        "url": alert.link,
    }


def _fitted(alert: Alert, spell: Callable[[str, str], str], fits: Callable[[str], bool]) -> str:
    """The longest sentences are shortened first, so that a long cause leaves room for the remedy and the link."""
    finding = alert.finding
    sentences = [f"Recovered: {finding.title}."] if alert.recovered else [finding.cause, finding.remedy]
    most = min(max(map(len, sentences)), _GOOGLE_CHAT_BYTES)  # no tool takes more
    while True:
        text = spell(" ".join(each if len(each) <= most else f"{each[:most]}…" for each in sentences), alert.link)
        if fits(text) or not most:
            return text
        most = most * 9 // 10


def _without_mentions(text: str) -> str:
    """An invisible space parts an @ from the name that follows it."""
    return re.sub(r"(?<![^\W_])@(?=\w)|@(?=everyone|here)", "@\N{ZERO WIDTH SPACE}", text)


def _for_slack(text: str, link: str) -> str:
    return html.escape(f"[TaskFlow] {_without_mentions(text)} {link}", quote=False)


def _for_discord(text: str, link: str) -> str:
    escaped = re.sub(r"[\\*_~`|<>\[\]#:-]", r"\\\g<0>", _without_mentions(" ".join(text.split())))
    return f"[TaskFlow] {escaped} {link}"


def _as_html(text: str, link: str) -> str:
    text, link = html.escape(text, quote=False), html.escape(link)
    return f'{text}<br><a href="{link}">{link}</a>' if urlsplit(link).scheme else f"{text}<br>{link}"


def _card(alert: Alert, paragraph: str) -> Body:
    """Google Chat refuses any field that it does not know. Only in a card can text be escaped."""
    card = {"sections": [{"widgets": [{"textParagraph": {"text": paragraph}}]}]}
    return {"text": re.sub(r"[<>*_~`]", " ", alert.subject[:200]), "cardsV2": [{"cardId": "alert", "card": card}]}


def _for_teams(alert: Alert) -> Body:
    """An Adaptive Card, which the workflow posts as it is."""
    text = _fitted(alert, lambda text, _link: text, lambda text: len(json.dumps(text)) <= _TEAMS_BYTES)
    colour = "good" if alert.recovered else "attention"
    blocks = [
        _rich_text(alert.subject[:200], weight="bolder", color=colour),
        *([] if alert.recovered else [_rich_text(text)]),
    ]
    is_absolute = bool(urlsplit(alert.link).scheme)
    card = {
        "$schema": "http://adaptivecards.io/schemas/adaptive-card.json",
        "type": "AdaptiveCard",
        "version": "1.2",
        "body": blocks if is_absolute else [*blocks, _rich_text(alert.link)],
        "actions": [{"type": "Action.OpenUrl", "title": "Open the dashboard", "url": alert.link}] * is_absolute,
    }
    attachment = {"contentType": "application/vnd.microsoft.card.adaptive", "contentUrl": None, "content": card}
    return {"type": "message", "attachments": [attachment]}


def _rich_text(text: str, **style: str) -> Body:
    """Unlike a TextBlock, it reads no Markdown. An invisible space disarms {{DATE()}} and <at>."""
    plain = re.sub(r"\{(?=\{)|<(?=/?at>)", "\\g<0>\N{ZERO WIDTH SPACE}", text)
    return {"type": "RichTextBlock", "inlines": [{"type": "TextRun", "text": plain, **style}]}


def _utf16_length(text: str) -> int:
    return len(text.encode("utf-16-le", "replace")) // 2
