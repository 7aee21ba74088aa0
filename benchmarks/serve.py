"""Tokens per second for one client and for eight on loopback, from `stoker serve` or `transformers serve`.

Each server is a process of its own. With --memory, the resident memory over many requests, bad ones among them.
"""

import argparse
import json
import random
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import psutil
from common import machine

PATH = "/v1/chat/completions"
HEADERS = {"Content-Type": "application/json"}
SYSTEM = "You write for a children's encyclopedia. Answer in full sentences and at length, and give an example."
TOPICS = "rivers volcanoes bees clocks bridges glass wheat comets whales paper trains salt violins maps frost silk"


def command_of(options: argparse.Namespace) -> list[str]:
    programs = Path(sys.executable).parent
    if options.server == "stoker":
        return [str(programs / "stoker"), "serve", options.model, "--device", "cpu", "--precision", options.precision]
    dtype = {"bf16": "bfloat16", "fp32": "float32"}[options.precision]
    command = [str(programs / "transformers"), "serve", options.model, "--device", "cpu", "--dtype", dtype]
    batching = [
        "--continuous-batching",
        "--cb-block-size",
        "32",
        "--cb-num-blocks",
        "128",
        "--cb-max-batch-tokens",
        "512",
    ]
    return command + (batching if options.server == "transformers-batching" else [])


@contextmanager
def serving(options: argparse.Namespace) -> Iterator[tuple[int, psutil.Process]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [*command_of(options), "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(OSError):
                    post(port, question(options, -1, 4))  # The warm-up too.
                    break
                time.sleep(0.5)
            yield port, psutil.Process(process.pid)
        finally:
            for each in family_of(psutil.Process(process.pid)):
                each.kill()


def family_of(process: psutil.Process) -> list[psutil.Process]:
    """transformers runs its model in a child."""
    return [process, *process.children(recursive=True)]


def cpu_seconds(process: psutil.Process) -> float:
    return sum(sum(each.cpu_times()[:2]) for each in family_of(process))


def post(port: int, body: Any, *, hangs_up: bool = False) -> tuple[int, bytes]:
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", PATH, body if isinstance(body, bytes) else json.dumps(body), HEADERS)
        response = connection.getresponse()
        return response.status, response.readline() if hangs_up else response.read()


def question(options: argparse.Namespace, number: int, tokens: int) -> dict[str, Any]:
    """No two are alike, so only the system turn can come from a cache."""
    first, second = random.Random(number).sample(TOPICS.split(), 2)
    asked = f"{number}. Tell me all about {first}, and then about {second}."
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": asked}]
    return {"model": options.model, "messages": messages, "max_tokens": tokens, "temperature": 0}


def measure_speed(options: argparse.Namespace, port: int, process: psutil.Process) -> None:
    print("| Server | Clients | Tokens | Tokens/s | Wall s | Server's CPU s |\n|---|---|---|---|---|---|")
    for clients in options.clients:
        bodies = [question(options, 1000 * clients + n, options.tokens) for n in range(clients * options.rounds)]
        start, used = time.perf_counter(), cpu_seconds(process)
        with ThreadPoolExecutor(clients) as pool:
            answers = list(pool.map(partial(post, port), bodies))
        wall, cpu = time.perf_counter() - start, cpu_seconds(process) - used
        if failed := [content for status, content in answers if status != 200]:
            raise SystemExit(f"{options.server} failed: {failed[0]!r}")
        tokens = sum(json.loads(content)["usage"]["completion_tokens"] for _, content in answers)
        print(f"| {options.server} | {clients} | {tokens} | {tokens / wall:.1f} | {wall:.1f} | {cpu:.1f} |", flush=True)


def mixed_request(options: argparse.Namespace, port: int, number: int) -> int:
    """Four in ten are refused, and one hangs up."""
    body = question(options, number, 4)
    schema = {"type": "object", "properties": {f"field{number}": {"type": "integer"}}}
    changes: list[Any] = [
        {},
        {"stream": True},
        {"temperature": 1, "n": 2, "stop": "."},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
        {"tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}], "tool_choice": "required"},
        {"stream": True, "max_tokens": 500},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": schema}}}},
        {"messages": [{"role": "user", "content": f"{number} " * 5000}]},
        {"temperature": "hot"},
        b'{"messages": [',
    ]
    change = changes[number % len(changes)]
    return post(port, change if isinstance(change, bytes) else body | change, hangs_up=number % len(changes) == 5)[0]


def measure_memory(options: argparse.Namespace, port: int, process: psutil.Process) -> None:
    print("| Requests | Resident MB | Statuses | Wall s | Server's CPU s |\n|---|---|---|---|---|")
    statuses, start, part = Counter[int](), time.perf_counter(), options.memory // 10
    for first in range(0, options.memory, part):
        with ThreadPoolExecutor(8) as pool:
            statuses.update(pool.map(partial(mixed_request, options, port), range(first, first + part)))
        memory, cpu = process.memory_info().rss / 2**20, cpu_seconds(process)
        wall = time.perf_counter() - start
        print(f"| {first + part} | {memory:.0f} | {dict(statuses)} | {wall:.0f} | {cpu:.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", choices=["stoker", "transformers", "transformers-batching"], default="stoker")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", choices=["bf16", "fp32"], default="bf16")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--rounds", type=int, default=2, help="requests from each client")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--memory", type=int, metavar="REQUESTS", help="measure memory over so many, in place of speed")
    options = parser.parse_args()
    print(f"{machine()}\n{options.model} in {options.precision}\n", flush=True)
    with serving(options) as (port, process):
        (measure_memory if options.memory else measure_speed)(options, port, process)


if __name__ == "__main__":
    main()
