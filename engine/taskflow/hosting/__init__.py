"""The host: the app that the engine runs in, with its settings and all that it hands over."""

from taskflow.base.masking import masked as masked
from taskflow.base.redaction import redact as redact
from taskflow.base.resources import require_temporary_folder as require_temporary_folder
from taskflow.hosting.current import adopt as adopt
from taskflow.hosting.current import adopt_named as adopt_named
from taskflow.hosting.current import current_host as current_host
from taskflow.hosting.current import settings as settings
from taskflow.hosting.extension import Check as Check
from taskflow.hosting.extension import Extension as Extension
from taskflow.hosting.extension import Finding as Finding
from taskflow.hosting.extension import Problems as Problems
from taskflow.hosting.host import Host as Host
from taskflow.hosting.mail import Alert as Alert
from taskflow.hosting.mail import EngineMail as EngineMail
from taskflow.hosting.mail import OutputMail as OutputMail
from taskflow.hosting.urls import database_url as database_url
from taskflow.hosting.urls import local_path as local_path
from taskflow.hosting.urls import server_url as server_url
from taskflow.hosting.variables import Address as Address
from taskflow.hosting.variables import BaseUrl as BaseUrl
from taskflow.hosting.variables import Lower as Lower
from taskflow.hosting.variables import Settings as Settings
