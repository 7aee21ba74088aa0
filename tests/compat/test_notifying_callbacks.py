"""RemoteMonitor and EmailCallback, against servers that the tests start on loopback."""

import base64
import email
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler
from socketserver import StreamRequestHandler, TCPServer
from urllib.parse import parse_qs

import pytest
from small_fits import batches, small_trainer

from stoker import EmailCallback, RemoteMonitor, StokerWarning


class Web(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        self.server.received.append((self.path, self.headers, body))
        self.send_response(307 if self.path == "/moved" else 200)
        self.send_header("Location", "/elsewhere")
        self.end_headers()

    def log_message(self, *arguments):
        pass


class Mail(StreamRequestHandler):
    REPLIES = {b"EHLO": b"250-here\r\n250 AUTH PLAIN", b"AUTH": b"235 ok", b"QUIT": b"221 bye"}  # noqa: RUF012

    def handle(self):
        self.wfile.write(b"220 here\r\n")
        for line in self.rfile:
            verb = line[:4].upper()
            if verb == b"AUTH":
                self.server.login = base64.b64decode(line.split()[2])
            if verb == b"DATA":
                self.wfile.write(b"354 go on\r\n")
                self.server.received.append(email.message_from_bytes(b"".join(iter(self.rfile.readline, b".\r\n"))))
            self.wfile.write(self.REPLIES.get(verb, b"250 ok") + b"\r\n")


@pytest.fixture
def serve():
    servers = []

    def start(handler):
        servers.append(server := TCPServer(("127.0.0.1", 0), handler))
        server.received, server.address = [], f"127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def fit(callback):
    return small_trainer().fit(batches(), epochs=2, callbacks=[callback], verbose=0)


@pytest.mark.parametrize("as_json", [False, True])
def test_remote_monitor_posts_each_epochs_values(serve, as_json):
    server = serve(Web)
    history = fit(RemoteMonitor(f"http://{server.address}", headers={"X-Run": "a"}, send_as_json=as_json)).history
    posted = [json.loads(body if as_json else parse_qs(body)["data"][0]) for _, _, body in server.received]
    assert [(logs["epoch"], logs["loss"]) for logs in posted] == list(enumerate(history["loss"]))
    assert {(path, headers["X-Run"]) for path, headers, _ in server.received} == {("/publish/epoch/end/", "a")}


def test_remote_monitor_follows_no_redirect(serve):
    server = serve(Web)
    with pytest.warns(StokerWarning, match="answered 307"):
        fit(RemoteMonitor(f"http://{server.address}", "/moved"))
    assert [path for path, _, _ in server.received] == ["/moved"] * 2


def test_mail_goes_to_every_receiver_after_each_epoch_and_at_the_end(serve):
    server, receivers = serve(Mail), ["a@example.org", "b@example.org"]
    report = {"mail_host": server.address, "mail_user": "me", "mail_pwd": "word"}
    history = fit(EmailCallback(mail_receivers=receivers, mail_subject="Trial", **report)).history
    assert [mail["Subject"] for mail in server.received] == [
        f"Trial | {end}" for end in ("Epoch 1", "Epoch 2", "Training finished")
    ]
    assert server.received[0]["To"] == "a@example.org, b@example.org"
    assert f"loss: {history['loss'][0]:.5f}" in server.received[0].get_payload()
    assert server.login == b"\0me\0word"


@pytest.mark.parametrize("listens", [True, False], ids=["silent", "refusing"])
@pytest.mark.parametrize(
    "build",
    [
        lambda address: RemoteMonitor(f"http://{address}", timeout=0.05),
        lambda address: EmailCallback("a@example.org", mail_host=address, timeout=0.05),
    ],
)
def test_a_server_that_fails_costs_a_warning_and_not_the_run(build, listens):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if listens:
            server.listen()
        with pytest.warns(StokerWarning, match="Training goes on"):
            assert fit(build(f"127.0.0.1:{server.getsockname()[1]}")).epoch == [1, 2]


@pytest.mark.parametrize(
    ("callback", "remedy"), [(RemoteMonitor(), "root="), (EmailCallback("a@example.org"), "mail_host=")]
)
def test_without_an_address_nothing_is_contacted(monkeypatch, callback, remedy):
    attempts = []
    monkeypatch.setattr(socket, "create_connection", lambda *arguments, **options: attempts.append(arguments))
    with pytest.warns(StokerWarning, match=remedy):
        fit(callback)
    assert not attempts
