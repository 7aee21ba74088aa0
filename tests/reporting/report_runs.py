"""Run folders written by hand, whose every figure is known."""

import json
from pydoc_data.topics import topics

ENGLISH = "\n".join(topics.values())
TINY = ["--n-layer", 2, "--n-head", 2, "--n-embd", 16, "--tokenizer", "char", "--batch-size", 4, "--log-to"]


def write_run(path, losses=(), *, config=None, summary=None, events=(), rows=()):
    path.mkdir(parents=True)
    base = {"format_version": 1, "job": "pretrain", "fingerprints": {"val": "v", "tokenizer": "t"}, "parent": None}
    rows = [{"step": step, "train/loss": loss, "time": step / 2} for step, loss in enumerate(losses, 1)] + list(rows)
    (path / "config.json").write_text(json.dumps(base | (config or {})))
    (path / "summary.json").write_text(json.dumps({"status": "finished", "step": len(losses)} | (summary or {})))
    for name, lines in (("metrics.jsonl", rows), ("events.jsonl", events)):
        (path / name).write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def data_of(page):
    """What a page gives its script to draw."""
    return json.loads(page.split('<script type="application/json" id="data">')[1].split("</script>")[0])


def state_of(folder):
    """Changes if anything in the folder is written, made or removed."""
    return {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}
