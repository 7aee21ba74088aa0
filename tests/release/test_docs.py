"""Runs the commands and the Python of each page in order, on made-up data, and follows the links."""

import contextlib
import io
import re
import shlex
import shutil
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
from chat_samples import write_model
from encoder_samples import write_encoder
from torch import nn

import stoker
from stoker.cli.commands import commands
from stoker.cli.parser import Parser
from stoker.registry import TASKS

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(sh|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)
DATA_FILE = re.compile(r"`(\w+\.jsonl?)`:\n\n```json\n(.*?)^```", re.MULTILINE | re.DOTALL)
IS_SIGNATURE = re.compile(r"\w+\(")
NEEDS_THE_HUB = re.compile(r"distilbert/|facebook/")


def blocks_of(page):
    found = BLOCK.findall(page.read_text(encoding="utf-8"))
    return [
        (kind, code) for kind, code in found if "stoker " in code or (kind == "python" and not IS_SIGNATURE.match(code))
    ]


def page_case(page):
    needs_the_hub = any(NEEDS_THE_HUB.search(code) for _, code in blocks_of(page))
    return pytest.param(page, id=page.name, marks=[pytest.mark.hub] if needs_the_hub else [])


def what_the_pages_take_as_given():
    net, batches = nn.Linear(2, 2), [(torch.randn(4, 2), torch.randint(2, (4,)))] * 4
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    data = {"loader": batches, "val_loader": batches}
    gan = {"gan": net, "d_optimizer": optimizer, "g_optimizer": torch.optim.SGD([net.bias], 0.1)}
    return {"nn": nn, "net": net, "optimizer": optimizer, "train_one_step": lambda _: 1.0, **data, **gan}


def run_line(cli, line):
    words = shlex.split(line.split(" > ")[0], comments=True)
    if "stoker" not in words or words[0] == "git":
        return
    command, *arguments = words[words.index("stoker") + 1 :]
    if words[0] != "stoker" or "--nproc" in words:  # Launching has tests of its own.
        Parser(command, commands()[command].settings_class).read(arguments)
        return
    if command == "finetune":
        arguments += ["--model", write_model(Path("tiny-chat-model"), context=1024)]
    if command == "embed" or (command == "classify" and arguments[0].endswith(".csv")):
        arguments += ["--model", write_encoder(Path("tiny-encoder"))]
    is_open_ended = command in [task.name for task in TASKS] and not {"--max-steps", "--fork"} & set(words)
    cli(command, *arguments, *(["--max-steps", 2] if is_open_ended else []))


@pytest.mark.sweep
@pytest.mark.parametrize("page", [page_case(page) for page in PAGES if blocks_of(page)])
def test_a_page_can_be_followed(cli, tmp_path, monkeypatch, page):
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
    for name in ("support.csv", "faq.csv", "held-out.csv"):
        (tmp_path / name).write_text("question,answer\n" + "".join(f"Is {n} there?,No {n}\n" for n in range(20)))
    for name in ("tickets.csv", "new.csv", "test.csv"):
        (tmp_path / name).write_text("text,label\n" + "".join(f"a lamp {n},{'ab'[n % 2]}\n" for n in range(20)))
    samples = Path(__file__).with_name("samples")
    for name in ("photos", "new-photos"):
        shutil.copytree(samples / "pictures", tmp_path / name)
    for name, rows in DATA_FILE.findall(page.read_text(encoding="utf-8")):
        (tmp_path / name).write_text(rows, encoding="utf-8")
    shutil.copy(samples / "rows.jsonl", tmp_path)
    (tmp_path / "book.txt").write_text("\n".join(topics.values())[:20_000], encoding="utf-8")
    names = what_the_pages_take_as_given()
    monkeypatch.setattr("stoker.finetune", partial(stoker.finetune, model=write_model(tmp_path / "tiny")))
    monkeypatch.setattr("stoker.classify", partial(stoker.classify, max_steps=2))
    with contextlib.chdir(tmp_path):
        for kind, code in blocks_of(page):
            if named := re.match(r"# (\w+\.py)\n", code):  # A block that opens with a file's name is that file.
                Path(named[1]).write_text(code, encoding="utf-8")
            if kind == "python":
                exec(code, names)
            else:
                for line in code.replace("\\\n", " ").splitlines():
                    run_line(cli, line)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings]
