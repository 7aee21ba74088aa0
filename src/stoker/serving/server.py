"""Starts and stops the server: HTTP on a thread of its own, and the model on the thread that loaded it.

On any other thread, torch would start a second team of OpenMP threads, and the two teams would slow each other.
"""

import errno
import ipaddress
import os
import signal
import socket
from contextlib import suppress
from threading import Thread
from typing import Any

import uvicorn

from stoker import registry
from stoker.runtime import console
from stoker.runtime.errors import InputError
from stoker.serving.app import create_app
from stoker.serving.guard import Guard
from stoker.serving.worker import Worker

KEY_VARIABLE = "STOKER_API_KEY"
_SECONDS_TO_CLOSE = 2


class Server:
    """Takes the port and loads the model. `run` then answers requests until `stop` or Ctrl-C."""

    def __init__(self, settings: Any) -> None:
        key = os.environ.get(KEY_VARIABLE, "").strip()
        self._socket, is_loopback = _listen(settings.host, settings.port, has_key=bool(key))
        try:
            model = registry.open_model(settings)
            self.worker = Worker(model)
            app = create_app(model, self.worker)
        except BaseException:
            self._socket.close()
            raise
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        self.url = f"http://{host}:{self._socket.getsockname()[1]}"
        guard = Guard(app, key, settings.host if is_loopback else None, settings.batch_size + settings.queue_size)
        self._http = uvicorn.Server(
            uvicorn.Config(
                guard,
                log_config=None,
                access_log=False,
                lifespan="off",
                ws="none",
                proxy_headers=False,
                server_header=False,
                timeout_graceful_shutdown=_SECONDS_TO_CLOSE,
            )
        )

    def run(self) -> None:
        thread = Thread(target=self._http.run, args=([self._socket],), daemon=True)
        thread.start()
        try:
            self.worker.run()
        finally:
            self._http.should_exit = True
            thread.join()
            self._socket.close()

    def stop(self) -> None:
        self.worker.stop()


def serve(settings: Any) -> None:
    """Serve until Ctrl-C or SIGTERM."""
    server = Server(settings)
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt):
            console.say(f"Serving {settings.model} at {server.url}, with OpenAI's API under /v1. Ctrl-C stops it.")
            server.run()
    finally:
        signal.signal(signal.SIGTERM, before)
    console.say("Stopped.")


def _listen(host: str, port: int, *, has_key: bool) -> tuple[socket.socket, bool]:
    """The socket, and whether only this machine can reach it."""
    try:
        # IPv4 first, where a name such as localhost has both.
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), key=lambda found: found[0])
        is_loopback = ipaddress.ip_address(address[0]).is_loopback
        if not (is_loopback or has_key):
            raise InputError(
                f"Other machines can reach --host {host}. Set {KEY_VARIABLE} to a secret that clients must send, "
                "or leave out --host."
            )
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise InputError(f"Port {port} is in use. Stop the program that has it, or give another --port.") from error
        raise InputError(f"Cannot listen on {host}, port {port}: {error}. Give another --host or --port.") from error
    # Connections inherit it. Without it, the end of a response waits some 40 ms for the client's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener, is_loopback
