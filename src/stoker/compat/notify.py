"""Callbacks that report to a server or by mail.

They contact only the address that they were given, wait a bounded time for it, and never fail a run.
"""

import http.client
import json
import smtplib
import socket
import ssl
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from email.message import EmailMessage
from urllib.parse import urlencode, urlsplit

from stoker.callbacks.base import Callback, Logs, numbers_in, readable
from stoker.compat.keras_callbacks import PeriodicCallback
from stoker.runtime.aliases import accepts_aliases
from stoker.runtime.console import warn
from stoker.runtime.files import without_nan

TIMEOUT_SECONDS = 10.0
LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")


class RemoteMonitor(Callback):
    """Posts each epoch's logs and its 0-based `epoch` to a server. A failure is a warning, and training goes on.

    Args:
        root: The server, such as "http://localhost:9000". Without one, nothing is sent.
        path: What follows `root` in the address.
        field: The form field that holds the logs as JSON.
        headers: More HTTP headers.
        send_as_json: Whether the JSON is the whole body, in place of a form.
        timeout: The seconds to wait for the server.
        run_callback: False switches the callback off, for example on all ranks but one.

    Example:
        >>> trainer.fit(loader, callbacks=[RemoteMonitor("http://localhost:9000", send_as_json=True)])
    """

    @accepts_aliases
    def __init__(
        self,
        root: str | None = None,
        path: str = "/publish/epoch/end/",
        field: str = "data",
        headers: Mapping[str, str] | None = None,
        send_as_json: bool = False,
        *,
        timeout: float = TIMEOUT_SECONDS,
        run_callback: bool = True,
    ) -> None:
        super().__init__(run_callback=run_callback)
        self.root = root
        self.path = path
        self.field = field
        self.headers = headers
        self.send_as_json = send_as_json
        self.timeout = timeout

    def on_train_begin(self, logs: Logs) -> None:
        if not self.root:
            warn('RemoteMonitor has no address, so it will send nothing. Pass root="http://host:port".')

    def on_epoch_end(self, global_step: int, epoch: int, logs: Logs) -> None:
        if self.root and self.trainer.world.is_main:
            content = json.dumps(without_nan({**numbers_in(logs), "epoch": epoch}))
            attempt("RemoteMonitor could not post to its server", lambda: self._post(content), self.timeout)

    def _post(self, content: str) -> None:
        # http.client follows no redirect and uses no proxy, so the logs go nowhere but to this address.
        address = urlsplit(f"{self.root}{self.path}")
        kinds = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}
        if address.scheme not in kinds or not address.hostname:
            raise ValueError("root must look like http://host:port or https://host")
        body = content if self.send_as_json else urlencode({self.field: content})
        kind = "application/json" if self.send_as_json else "application/x-www-form-urlencoded"
        target = address.path + (f"?{address.query}" if address.query else "")
        with closing(kinds[address.scheme](address.netloc.rpartition("@")[2], timeout=self.timeout)) as connection:
            connection.request("POST", target or "/", body, {"Content-Type": kind, **(self.headers or {})})
            reply = connection.getresponse()
            if reply.status >= http.HTTPStatus.MULTIPLE_CHOICES:
                raise ValueError(f"{address.hostname} answered {reply.status} {reply.reason}")


class EmailCallback(PeriodicCallback):
    """Mails the logs during training and at its end. A failure is a warning, and training goes on.

    The connection is encrypted where the server offers it, and a password is sent unencrypted only to this machine.

    Args:
        receivers: One address or several.
        subject: The start of each subject line.
        method: "epoch" mails after each epoch, and "step" every `interval` steps.
        interval: The steps between mails, for "step".
        mail_host: The SMTP server, as "host" or "host:port". Without one, nothing is sent.
        mail_user: The name to log in with.
        mail_pwd: Its password.
        sender: The From address. If unset, `mail_user` or the first receiver.
        timeout: The seconds to wait for the server.
        run_callback: False switches the callback off, for example on all ranks but one.

    Example:
        >>> trainer.fit(loader, callbacks=[EmailCallback("me@example.org", mail_host="smtp.example.org:587")])
    """

    @accepts_aliases
    def __init__(
        self,
        receivers: str | Sequence[str],
        subject: str = "",
        method: str = "epoch",
        interval: int = 10,
        mail_host: str | None = None,
        mail_user: str | None = None,
        mail_pwd: str | None = None,
        sender: str | None = None,
        *,
        timeout: float = TIMEOUT_SECONDS,
        run_callback: bool = True,
    ) -> None:
        super().__init__(method, interval, run_callback)
        self.receivers = [receivers] if isinstance(receivers, str) else list(receivers)
        self.subject = subject
        self.sender = sender
        self.timeout = timeout
        self.mail_host = mail_host
        self.mail_user = mail_user
        self.mail_pwd = mail_pwd

    def on_train_begin(self, logs: Logs) -> None:
        if not self.mail_host:
            warn('EmailCallback has no mail host, so it will send nothing. Pass mail_host="smtp.example.org:587".')

    def on_train_end(self, logs: Logs) -> None:
        self._mail("Training finished", logs)

    def process(self, number: int, logs: Logs) -> None:
        self._mail(f"{self.method.capitalize()} {number}", logs)

    def _mail(self, title: str, logs: Logs) -> None:
        if self.mail_host and self.trainer.world.is_main:
            subject = f"{self.subject} | {title}" if self.subject else title
            text = "\n".join(f"{name}: {readable(value)}" for name, value in numbers_in(logs).items())
            failure = f"EmailCallback could not send through {self.mail_host}"
            attempt(failure, lambda: self._deliver(subject, text), self.timeout)

    def _deliver(self, subject: str, text: str) -> None:
        message = EmailMessage()
        message["Subject"] = " ".join(subject.split())
        message["From"] = self.sender or (self.mail_user if "@" in (self.mail_user or "") else self.receivers[0])
        message["To"] = ", ".join(self.receivers)
        message.set_content(text)
        address = urlsplit(f"//{self.mail_host}")
        with connect_to_mail_host(address.hostname or "", address.port or smtplib.SMTP_PORT, self.timeout) as server:
            if self.mail_user and self.mail_pwd:
                if not isinstance(server.sock, ssl.SSLSocket) and address.hostname not in LOOPBACK_HOSTS:
                    raise ValueError("it offers no encryption, so the password was not sent; try port 465 or 587")
                server.login(self.mail_user, self.mail_pwd)
            server.send_message(message)


def connect_to_mail_host(host: str, port: int, timeout: float) -> smtplib.SMTP:
    """An SMTP connection, encrypted if the server can."""
    own_name = socket.gethostname()  # Left to itself, smtplib asks the DNS for this.
    if port == smtplib.SMTP_SSL_PORT:
        return smtplib.SMTP_SSL(host, port, own_name, timeout=timeout, context=ssl.create_default_context())
    server = smtplib.SMTP(host, port, own_name, timeout)
    server.ehlo_or_helo_if_needed()
    if server.has_extn("starttls"):
        server.starttls(context=ssl.create_default_context())
    return server


def attempt(failure: str, action: Callable[[], None], timeout: float) -> None:
    """Run `action`, and turn its error or its lateness into a warning.

    It runs in a thread because a socket's timeout bounds neither a name lookup nor a server that answers in a trickle.
    """
    errors: list[Exception] = []

    def guarded() -> None:
        try:
            action()
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=guarded, daemon=True)
    thread.start()
    thread.join(timeout)
    if thread.is_alive() or errors:
        warn(f"{failure}: {errors[0] if errors else f'timed out after {timeout:g} s'}. Training goes on.")
