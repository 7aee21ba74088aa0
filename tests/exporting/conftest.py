"""The real llama.cpp and Ollama, each on a loopback port and in a folder of its own."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager
from http.client import HTTPConnection

import pytest


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not on the PATH; .ci/run installs it from conda-forge")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def request(port, path, **body):
    connection = HTTPConnection("127.0.0.1", port, timeout=300)
    try:
        connection.request("POST" if body else "GET", path, json.dumps(body) if body else None)
        response = connection.getresponse()
        content = response.read()
    finally:
        connection.close()
    if response.status != 200:
        raise ConnectionError(f"{path}: {response.status} {content}")
    return json.loads(content)


@contextmanager
def serving(command, port, health, log, env=None):
    """Yield a function that posts to the server."""
    with log.open("wb") as output:
        server = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, env=env)
    try:
        deadline = time.monotonic() + 120
        while True:
            try:
                request(port, health)
                break
            except ConnectionError:
                assert server.poll() is None and time.monotonic() < deadline, log.read_text(errors="replace")[-3000:]
                time.sleep(0.05)
        yield lambda path, **body: request(port, path, **body)
    finally:
        server.terminate()
        server.wait()


@pytest.fixture
def llama_server(tmp_path):
    """`with llama_server(file) as post`. Its cache of keys and values is in fp32, as ours is."""
    server = program("llama-server")

    def start(file, context=512):
        port = free_port()
        place = ["--host", "127.0.0.1", "--port", port, "--offline", "--no-webui"]
        size = ["--threads", 1, "--parallel", 1, "--ctx-size", context, "--no-warmup", "--fit", "off"]
        exact = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
        return serving([server, "--model", file, *place, *size, *exact], port, "/health", tmp_path / "llama.log")

    return start


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """`ollama(modelfile)` creates the model, and returns a function that posts a request for it."""
    executable = program("ollama")
    home = tmp_path_factory.mktemp("ollama")
    port = free_port()
    own = {"HOME": str(home), "OLLAMA_MODELS": str(home / "models"), "OLLAMA_HOST": f"127.0.0.1:{port}"}
    env = {"PATH": os.environ["PATH"], "OLLAMA_NO_CLOUD": "1"} | own
    with serving([executable, "serve"], port, "/api/version", home / "ollama.log", env) as post:

        def create(modelfile):
            # Ollama would take the name of a file that is not there for a model to download.
            source = modelfile.read_text(encoding="utf-8").splitlines()[0].removeprefix("FROM ")
            assert (modelfile.parent / source).is_file()
            done = subprocess.run([executable, "create", "mine", "-f", modelfile], env=env, capture_output=True)
            assert done.returncode == 0, done.stderr.decode()
            options = {"temperature": 0, "num_thread": 1, "num_predict": 200, "num_ctx": 4096}
            return lambda path, **body: post(path, **{"model": "mine", "stream": False, "options": options} | body)

        yield create
