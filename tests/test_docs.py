"""The manual's commands and links."""

import os
import re
import shlex
from itertools import takewhile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from click.testing import CliRunner

import regrow
from regrow.cli.main import main
from regrow.tasks.recipes import resolve

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks_in(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def commands_in(page):
    lines = "".join(blocks_in(page, "sh")).replace("\\\n", " ").splitlines()
    words = (shlex.split(line, comments=True) for line in lines if line.startswith("regrow "))
    return [list(takewhile(lambda word: word not in "<>|", each[1:])) for each in words]


def is_quick(words):
    """It needs only the bundled digits, or what an earlier command on its page has made."""
    return words == ["recipes"] or words[1] == "digits-rigl" or Path(words[1]).exists()


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if commands_in(page)], ids=lambda page: page.name)
def test_quick_commands_run_and_the_others_parse(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for words in commands_in(page):
        if is_quick(words):
            result = CliRunner().invoke(main, words, catch_exceptions=False)
            differ = words[0] == "compare" and page.name == "runs.md"
            assert result.exit_code == differ, (words, result.output)
            continue
        given = main.commands[words[0]].make_context(words[0], words[1:]).params
        if words[0] in ("train", "plan") and not given["recipe"].endswith(".yaml"):
            assert resolve(given["recipe"], given["overrides"]).name == given["recipe"]


def test_the_readmes_loop_trains():
    torch.manual_seed(0)
    model, inputs, targets = torch.nn.Sequential(torch.nn.Linear(40, 4)), torch.randn(8, 40), torch.arange(8) % 4
    (code,) = blocks_in(ROOT / "README.md", "python")
    exec(code, {"regrow": regrow, "torch": torch, "F": F, "model": model, "batches": [(inputs, targets)] * 1000})
    assert model[0].nonzeros == 16
    assert F.cross_entropy(model(inputs), targets) < 0.8


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8")):
        file = Path(os.path.normpath(page.parent / target)) if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], target
