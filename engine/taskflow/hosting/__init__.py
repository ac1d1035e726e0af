"""The host: the app that the engine runs in, with its settings and all that it hands over."""

from taskflow.hosting.current import adopt, current_host, settings
from taskflow.hosting.extension import Check, Extension, Problems
from taskflow.hosting.finding import Finding
from taskflow.hosting.host import Host
from taskflow.hosting.mail import Alert, EngineMail, OutputMail
from taskflow.hosting.variables import Settings

__all__ = [
    "Alert",
    "Check",
    "EngineMail",
    "Extension",
    "Finding",
    "Host",
    "OutputMail",
    "Problems",
    "Settings",
    "adopt",
    "current_host",
    "settings",
]
