import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest

from sslkd.config import flatten_config, get_default_config
from sslkd.methods import METHODS
from sslkd.models import MODELS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_every_key_and_model_is_documented():
    page = (ROOT / "docs/config.md").read_text(encoding="utf-8")
    assert [
        name for name in [*flatten_config(get_default_config()), *MODELS] if f"`{name}`" not in page
    ] == []


def test_every_method_has_its_row_and_says_if_it_needs_one_class():
    page = (ROOT / "docs/methods.md").read_text(encoding="utf-8")
    rows = dict(re.findall(r"^\| `(\w+)` (†?)", page, re.MULTILINE))
    assert rows == {name: "†" * ("one class" in x.requirements) for name, x in METHODS.items()}


def test_the_example_of_a_method_trains(train, tmp_path, monkeypatch):
    page = (ROOT / "docs/methods.md").read_text(encoding="utf-8")
    (tmp_path / "my_method.py").write_text(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0])
    monkeypatch.syspath_prepend(tmp_path)
    results = train(tmp_path / "run", {"method.name": "my_method:Entropy", "method.weight": "0.3"})
    last = json.loads((tmp_path / "run" / "metrics.jsonl").read_text().splitlines()[-1])
    assert results["test"]["ensemble"]["accuracy"] > 0.8 and last["unlabeled_loss"] > 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_examples_of_a_model_and_a_loop_run(tmp_path, monkeypatch):
    page = (ROOT / "docs/python.md").read_text(encoding="utf-8")
    _, model, loop = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    (tmp_path / "mine.py").write_text(model)
    monkeypatch.syspath_prepend(tmp_path)
    exec(loop, names := {})
    del sys.modules["mine"]
    assert names["metrics"].loss.shape == (3,) and np.isfinite(names["metrics"].loss).all()
