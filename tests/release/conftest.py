import json
import shutil
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.fixture(params=sorted(path.name for path in (HERE / "stored").iterdir()))
def expected(request, tmp_path, monkeypatch):
    """Work in a copy of what one release stored. Gives the commands that made it, and their results."""
    for folder in (HERE / "samples", HERE / "stored" / request.param):
        shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())
