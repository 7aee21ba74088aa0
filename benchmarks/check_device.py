"""Proves a machine: the device's exactness and resume tests, then short benchmarks beside transformers and TRL.

    python benchmarks/check_device.py

It needs no network, ends within 15 minutes, goes on past a failure, and writes one page. Each part runs in a process
of its own, on one device. The exit status is 1 if any failed or ran out of time.
"""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any
from xml.etree import ElementTree

import psutil
from common import machine

HERE = Path(__file__).resolve().parent
SECONDS = 870
H100_TARGETS = {"ratio": 1.2, "utilisation": 0.45}
LORA_TARGET = 1.5
RATED_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200": 989, "A100": 312}
"""Dense bf16. The first name that a card's contains counts."""
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


@dataclass(frozen=True)
class Device:
    kind: str
    name: str
    gigabytes: float
    precision: str

    @property
    def rated_flops(self) -> float | None:
        words = f" {self.name.replace('-', ' ')} "
        return next((1e12 * rate for name, rate in RATED_TFLOPS.items() if f" {name} " in words), None)


@dataclass
class Runner:
    """Runs the parts against one deadline, and keeps what went wrong."""

    deadline: float
    failures: dict[str, str] = field(default_factory=dict)

    def run(self, name: str, arguments: list[Any], seconds: float) -> str | None:
        """What `python ARGUMENTS` prints, or None if it fails or takes longer than `seconds`."""
        print(f"{name} ...", file=sys.stderr, flush=True)
        seconds = min(seconds, self.deadline - time.monotonic())
        if seconds < 1:
            self.failures[name] = "No time was left to start it."
            return None
        with (
            tempfile.TemporaryFile("w+", errors="replace") as out,
            tempfile.TemporaryFile("w+", errors="replace") as err,
        ):
            process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=out, stderr=err, cwd=HERE.parent)
            try:
                cause = f"Exit status {status}." if (status := process.wait(seconds)) else None
            except subprocess.TimeoutExpired:
                cause = f"Stopped after {seconds:.0f} s."
            finally:
                end_with_children(process)
            out.seek(0)
            err.seek(0)
            if cause is None:
                return out.read()
            self.failures[name] = "\n".join([cause, *(out.read() + err.read()).strip().splitlines()[-12:]])
            return None

    def measure(self, name: str, arguments: list[Any], seconds: float) -> Any:
        """The JSON that a benchmark prints on its last line, or None."""
        if (printed := self.run(name, arguments, seconds)) is None:
            return None
        try:
            return json.loads(printed.splitlines()[-1])
        except (IndexError, ValueError):
            self.failures[name] = f"It printed no result.\n{printed[-500:]}"
            return None


def end_with_children(process: subprocess.Popen) -> None:
    if process.poll() is None:
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


def find_device(wanted: str) -> Device:
    import torch

    from stoker.runtime import memory
    from stoker.runtime.device import choose_device, has_native_bf16

    device = choose_device(wanted)
    name = machine().split(",")[0]
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    elif device.type == "mps":
        name = torch.backends.mps.get_name()
    return Device(device.type, name, memory.available(device) / 1e9, "bf16" if has_native_bf16(device) else "fp32")


def run_tests(runner: Runner, device: Device, scratch: Path) -> list[str]:
    files = ["tests/device", "tests/engine/test_updates.py", "tests/models/test_gpt_model.py"]
    markers = "device or gpu" if device.kind == "cuda" else "device"
    return outcomes_of(runner, "The tests", [*files, "-m", markers, f"--on-device={device.kind}"], scratch)


def take_the_tour(runner: Runner, device: Device, scratch: Path) -> list[str]:
    os.environ["STOKER_TEST_DEVICE"] = device.kind
    return outcomes_of(runner, "The tour", ["tests/systems/tour.py"], scratch)


def outcomes_of(runner: Runner, part: str, selection: list[str], scratch: Path) -> list[str]:
    report = scratch / f"{part}.xml"
    options = ["-q", "--tb=line", "-p", "no:cacheprovider", f"--junitxml={report}"]
    runner.run(part, ["-m", "pytest", *selection, *options], 150)
    if not report.exists():
        return ["The tests did not come to an end."]
    outcomes: dict[str, list[str]] = {}
    for case in ElementTree.parse(report).iter("testcase"):
        name, _, variant = case.attrib["name"].removesuffix("]").partition("[")
        faults = [child.tag for child in case if child.tag in ("failure", "error", "skipped")]
        outcome = "passed" if not faults else "skipped" if faults == ["skipped"] else "**failed**"
        outcomes.setdefault(name, []).append(f"{variant} {outcome}".strip())
    return table(["Test", "Outcome"], [[f"`{name}`", ", ".join(each)] for name, each in outcomes.items()])


def race_gpt2(runner: Runner, device: Device) -> list[str]:
    batch, block, warmup, updates = 1, 256, 1, 3
    if device.kind != "cpu":
        batch = next((size for size in (32, 16, 8, 4, 2) if device.gigabytes >= 2.3 * size), 1)
        block, warmup, updates = (1024, 5, 20) if device.kind == "cuda" else (512, 2, 5)
    script = [HERE / "gpt2_update.py", "--device", device.kind, "--batch", batch, "--block", block]
    script += ["--warmup", warmup, "--updates", updates, "--child"]
    peak = runner.measure("The matrix product", [*script, f"peak-{device.precision}"], 40)
    rows, verdicts = [], []
    for suffix, seconds in [("-compiled", 150), ("", 90)] if device.kind == "cuda" else [("", 90)]:
        names = [f"{library}-{device.precision}{suffix}" for library in ("stoker", "trainer")]
        ours, peer = (runner.measure(f"GPT-2, {name}", [*script, name], seconds) for name in names)
        for name, result in zip(names, (ours, peer), strict=True):
            rows.append([name, *gpt2_cells(result, peer, peak, device, batch * block)])
        if suffix and ours and peer and "H100" in device.name:
            verdicts = ["", against_targets(ours, peer, device)]
    heads = ["Seconds per update", "Tokens/s", "Speed over the peer's", "Of the measured peak", "Of the rated peak"]
    rate = f" The best matrix product ran at {peak['rate'] / 1e12:,.2f} TFLOP/s." if peak else ""
    about = f"Batches of {batch} × {block} tokens. The peer, `trainer`, is transformers' Trainer.{rate}"
    return [about, "", *table(["Contestant", *heads, "Peak GB", "Last loss"], rows), *verdicts]


def gpt2_cells(result: Any, peer: Any, peak: Any, device: Device, tokens: int) -> list[str]:
    if result is None:
        return ["**failed**", *[""] * 6]
    seconds = median(result["seconds"])
    rate = result["flops"] / seconds
    return [
        f"{seconds:.3f}",
        f"{tokens / seconds:,.0f}",
        f"{median(peer['seconds']) / seconds:.2f}×" if peer else "",
        f"{rate / peak['rate']:.0%}" if peak else "",
        f"{rate / device.rated_flops:.0%}" if device.rated_flops else "not known",
        f"{result['bytes'] / 1e9:.1f}",
        f"{result['loss']:.3f}",
    ]


def against_targets(ours: Any, peer: Any, device: Device) -> str:
    seconds = median(ours["seconds"])
    found = {"ratio": median(peer["seconds"]) / seconds, "utilisation": ours["flops"] / seconds / device.rated_flops}
    ratio, utilisation = ("met" if found[name] >= target else "**missed**" for name, target in H100_TARGETS.items())
    return (
        f"Compiled, on an H100: the target of {H100_TARGETS['ratio']}× the peer is {ratio}, "
        f"and that of {H100_TARGETS['utilisation']:.0%} of the rated peak is {utilisation}."
    )


def race_lora(runner: Runner, device: Device, scratch: Path) -> list[str]:
    model = scratch / "model"
    if runner.run("A model to tune", [HERE / "made_up_chat.py", model], 60) is None:
        return ["There was no model to tune."]
    script = [HERE / "finetune.py", scratch, "--sets", "made-up", "--model", model, "--device", device.kind, "--json"]
    script += ["--updates", 20 if device.kind == "cuda" else 1, "--seconds", 10, "--contenders"]
    names = ["stoker", "trl-fastest"] if find_spec("trl") else ["stoker"]
    results = {name: runner.measure(f"LoRA, {name}", [*script, name], 120) for name in names}
    peer = results.get("trl-fastest")
    rows, verdicts = [], []
    if device.kind == "cuda" and peer and (ours := results["stoker"]):
        is_met = peer["seconds"] >= LORA_TARGET * ours["seconds"]
        verdicts = ["", f"The target of {LORA_TARGET}× the peer is {'met' if is_met else '**missed**'}."]
    for name, result in results.items():
        ratio = f"{peer['seconds'] / result['seconds']:.2f}×" if peer and result else ""
        rows.append([name, f"{result['seconds']:.3f}" if result else "**failed**", ratio])
    about = "Rank 16 on a random model of SmolLM2-135M's shape, with 16 made-up conversations an update."
    absent = "" if find_spec("trl") else " TRL is not installed, so there is no peer."
    return [about + absent, "", *table(["Contestant", "Seconds per update", "Speed over the peer's"], rows), *verdicts]


def table(heads: list[str], rows: list[list[str]]) -> list[str]:
    return [f"| {' | '.join(cells)} |" for cells in [heads, ["---"] * len(heads), *rows]]


def verdict(failures: dict[str, str]) -> str:
    return f"Failed: {'; '.join(failures)}." if failures else "Nothing failed."


def page(device: Device, sections: dict[str, list[str]], failures: dict[str, str], seconds: float) -> str:
    versions = ", ".join(f"{name} {version(name)}" for name in ("stoker", "transformers"))
    lines = [
        f"# stoker on {device.name}",
        "",
        f"**{verdict(failures)}** The check took {seconds:.0f} s.",
        "",
        f"Device `{device.kind}` with {device.gigabytes:.0f} GB free, in {device.precision}. {platform.system()}, "
        f"Python {platform.python_version()}, {versions}. Host: {machine()}.",
    ]
    details = {f"Failed: {name}": ["```", text, "```"] for name, text in failures.items()}
    for title, body in (sections | details).items():
        lines += ["", f"## {title}", "", *body]
    return "\n".join(lines) + "\n"


def main() -> None:
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=("auto", "cpu", "cuda", "mps"), default="auto")
    parser.add_argument("--output", type=Path, default=Path("runs/check-device.md"))
    options = parser.parse_args()
    os.environ.update(OFFLINE)
    # transformers' Trainer would spread over all the GPUs that it sees.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    try:
        device = find_device(options.device)
    except ValueError as error:
        parser.error(str(error))
    options.output.parent.mkdir(parents=True, exist_ok=True)

    runner = Runner(start + SECONDS)
    with tempfile.TemporaryDirectory() as scratch:
        sections = {
            "Exactness and resuming": run_tests(runner, device, Path(scratch)),
            "Every command, against the CPU": take_the_tour(runner, device, Path(scratch)),
            "LoRA": race_lora(runner, device, Path(scratch)),
            "GPT-2 124M": race_gpt2(runner, device),
        }
    options.output.write_text(page(device, sections, runner.failures, time.monotonic() - start), encoding="utf-8")
    print(f"{verdict(runner.failures)} The page is {options.output}.")
    sys.exit(bool(runner.failures))


if __name__ == "__main__":
    main()
