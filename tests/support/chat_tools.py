"""The webhooks of Slack, Discord, Google Chat and Teams on loopback, with the rules and limits that each documents."""

import html
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

SLACK = "/services/T0123/B0456/slackSecret"
DISCORD = "/api/webhooks/1234567890/discord-Secret"
DISCORD_AS_SLACK = f"{DISCORD}/slack"
GOOGLE_CHAT = "/v1/spaces/AAAA1/messages?key=googleKey&token=googleSecret%3D"
TEAMS = "/powerautomate/automations/direct/workflows/0a1b/triggers/manual/paths/invoke?api-version=1&sig=teamsSecret"


class Refused(Exception):
    pass


def require(condition, otherwise):
    if not condition:
        raise Refused(otherwise)


def slack(body, _size):
    """Each tool returns the text that a reader sees, and what in it was taken for markup or a mention."""
    require(body.get("text"), "no_text")
    text = body["text"][:4000]  # the rest may come as another message
    markup = re.findall(r"[*_~`]", text) if body.get("mrkdwn", True) else []
    return html.unescape(text), markup + re.findall(r"<[^>]*>|(?<!\w)@\w+", text)


def discord(body, _size):
    text = body.get("content", "")
    require(text, "Cannot send an empty message")
    require(len(text.encode("utf-16-le")) <= 2 * 2000, "Must be 2000 or fewer in length.")
    mentions = [] if body.get("allowed_mentions") == {"parse": []} else re.findall(r"@everyone|@here|<@&?\d+>", text)
    unescaped = re.sub(r"\\[^0-9A-Za-z\s]", "", text)
    return re.sub(r"\\([^0-9A-Za-z\s])", r"\1", text), mentions + re.findall(r"[*_~`|<]|\]\(|\n", unescaped)


def discord_as_slack(body, size):
    return discord({"content": body.get("text")}, size)


def google_chat(body, size):
    require(body.keys() <= {"text", "cardsV2", "fallbackText", "thread"}, "Invalid JSON payload received. Unknown name")
    require(size <= 32_000, "The message is too long.")
    sections = [section for each in body.get("cardsV2", ()) for section in each["card"]["sections"]]
    cards = " ".join(widget["textParagraph"]["text"] for section in sections for widget in section["widgets"])
    cards = re.sub(r'<br>|<a href="http://localhost[^"]*">([^<]*)</a>', r" \1", cards)  # the link to the dashboard
    text = body.get("text", "")
    return f"{text} {html.unescape(cards)}", re.findall(r"<[^>]*>|[*_~`]", text) + re.findall(r"<[^>]*>", cards)


def teams(body, _size):
    """The workflow posts the card of each attachment."""
    require(body.get("type") == "message" and body.get("attachments"), "The flow has no attachment to post.")
    [attachment] = body["attachments"]
    card = attachment["content"]
    require(attachment["contentType"] == "application/vnd.microsoft.card.adaptive", "That is no adaptive card.")
    require(card["type"] == "AdaptiveCard" and "1.2" <= card["version"] <= "1.5", "The card cannot be shown.")
    require(len(json.dumps(card)) <= 28_000, "Request Entity too large")
    markdown = " ".join(block["text"] for block in card["body"] if block["type"] == "TextBlock")
    text = " ".join([markdown, *(run["text"] for block in card["body"] for run in block.get("inlines", ()))])
    markup = re.findall(r"[*_]|\]\(", markdown) + re.findall(r"<at>|\{\{(?:DATE|TIME)\(", text)
    return " ".join([text, *(action["url"] for action in card["actions"])]), markup


TOOLS = {SLACK: slack, DISCORD: discord, DISCORD_AS_SLACK: discord_as_slack, GOOGLE_CHAT: google_chat, TEAMS: teams}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        data = self.rfile.read(int(self.headers["Content-Length"]))
        status, answer = self.server.refusal or self.server.take(self.path, data)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(answer.encode())

    def log_message(self, *_):
        pass


class ChatTools(HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.shown, self.markup = [], []
        #: A status and a text with which to answer everything.
        self.refusal = None
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def url(self, path):
        return f"http://127.0.0.1:{self.server_port}{path}"

    def take(self, path, data):
        try:
            shown, markup = TOOLS[path](json.loads(data), len(data))
        except Refused as refusal:
            return 400, str(refusal)
        self.shown.append(shown.replace("\N{ZERO WIDTH SPACE}", ""))
        self.markup += markup
        return 200, "ok"

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
