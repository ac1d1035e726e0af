"""An SMTP server that takes 20 ms for each mail, in a process of its own."""

import signal

from tests.support.mail_server import MailServer

if __name__ == "__main__":
    print(MailServer(seconds_per_mail=0.02).url, flush=True)
    signal.pause()
