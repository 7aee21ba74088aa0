"""What a release offered to programs is still there: names, arguments, defaults, attributes, hooks and flags.

scripts/store_surface.py wrote the files under surfaces/, and they are never edited. Additions are free.
"""

import json
import runpy
from pathlib import Path

import pytest

import stoker

ROOT = Path(__file__).parents[2]
SURFACES = sorted(Path(__file__).with_name("surfaces").iterdir())
CORRECTED = {
    # With "auto", predict disagreed with evaluate on a processor that has bf16.
    "stoker predict --precision": "fp32",
}

REMOVED = {"stoker evaluate --max-sets"}
"""The changelog gives the upgrade step for each."""


def takes_the_same_calls(old, new):
    """Whether every call that fitted the signature `old` fits `new` and means the same."""
    count = len(old["positional"])
    rest = new["positional"][count:] + new["others"]
    added = set(rest) - set(old["others"])
    # After *args, a new positional parameter would take an argument that went there.
    has_varargs = any(each.startswith("*") and not each.startswith("**") for each in old["others"])
    return (
        new["positional"][:count] == old["positional"]
        and set(old["others"]) <= set(rest)
        and all("=" in each or each.startswith("*") for each in added)
        and not (has_varargs and len(new["positional"]) > count)
    )


def is_kept(old, new):
    return takes_the_same_calls(old, new) if isinstance(old, dict) else old == new


@pytest.mark.parametrize("path", SURFACES, ids=lambda path: path.stem)
def test_all_that_a_release_offered_is_still_there(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    released = json.loads(path.read_text()) | CORRECTED
    released = {name: fact for name, fact in released.items() if name not in REMOVED}
    today = runpy.run_path(str(ROOT / "scripts" / "store_surface.py"))["surface"]()
    old_hooks = {call.split()[0] for call in released["hooks in order"]}
    today["hooks in order"] = [call for call in today["hooks in order"] if call.split()[0] in old_hooks]

    assert [name for name in released if name not in today] == []
    assert {name: (old, today[name]) for name, old in released.items() if not is_kept(old, today[name])} == {}


@pytest.mark.parametrize(
    ("positional", "others", "is_allowed"),
    [
        (["a", "b=1", "new=0"], ["c=2"], True),
        (["a", "b=1"], ["new=0", "c=2", "**more"], True),
        (["a", "b=1", "c=2"], [], True),
        (["a", "new=0", "b=1"], ["c=2"], False),
        (["a", "b=3"], ["c=2"], False),
        (["a"], ["b=1", "c=2"], False),
        (["a", "b=1"], ["c=3"], False),
        (["a", "b=1"], ["c=2", "new"], False),
    ],
)
def test_a_signature_may_only_gain_optional_parameters_at_its_end(positional, others, is_allowed):
    old = {"positional": ["a", "b=1"], "others": ["c=2"]}
    assert takes_the_same_calls(old, {"positional": positional, "others": others}) == is_allowed


def test_the_generated_references_are_current():
    for path, make in runpy.run_path(str(ROOT / "scripts" / "write_references.py"))["GENERATED"].items():
        assert path.read_text(encoding="utf-8") == make(), "Run scripts/write_references.py."


def test_every_public_name_is_in_the_api_reference():
    text = "".join((ROOT / "docs" / page).read_text(encoding="utf-8") for page in ("api.md", "python.md"))
    assert [name for name in stoker.__all__ if name not in text] == []
