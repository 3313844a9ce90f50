from pathlib import Path

from regrow.cli.reference import chapters, markdown


def test_the_reference_page_is_current():
    page = Path(__file__).parents[2] / "docs/config-reference.md"
    assert page.read_text(encoding="utf-8") == f"{markdown()}\n", "run `make docs`"


def test_every_setting_says_what_it_means_and_what_it_takes():
    rows = [row for chapter in chapters() for row in chapter.rows]
    assert {"seed", "optimizer.lr", "model.hidden", "model.args"} <= {row.key for row in rows}
    assert [row.key for row in rows if not row.meaning or "a value" in row.takes] == []
