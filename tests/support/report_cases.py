"""Runs made by hand, and a report's page read back as a browser would parse it."""

import base64
import csv
import io
import json
from html.parser import HTMLParser

import numpy as np
from PIL import Image

import regrow
from regrow.runs.folder import RunFolder


def logged_run(path, losses=(), *, result=None, records=(), **config):
    """It logs a loss at each step from 1 on, at two seconds a step."""
    with RunFolder(path) as run:
        run.write_config({"task": "image", "seed": 0, "out": str(path)} | config)
        lines = [{"step": n, "seconds": 2.0 * n, "train": {"loss": loss}} for n, loss in enumerate(losses, 1)]
        for record in [*lines, *records]:
            run.log(record)
        if result:
            run.write_result(result)
    return path


class Page(HTMLParser):
    def __init__(self, runs, folder):
        super().__init__()
        self.file = regrow.report(runs, folder / "report.html")
        self.elements, self.rows, self.text, self._in_cell = [], [], "", False
        self.feed(self.file.read_text(encoding="utf-8"))
        self.rows = [[" ".join(cell.split()) for cell in row] for row in self.rows]

    def handle_starttag(self, tag, attrs):
        self.elements.append({"tag": tag, **dict(attrs)})
        if tag == "tr":
            self.rows.append([])
        if tag in ("td", "th"):
            self.rows[-1].append("")
            self._in_cell = True

    def handle_endtag(self, tag):
        self._in_cell &= tag not in ("td", "th")

    def handle_data(self, data):
        if self.elements and self.elements[-1].get("id") == "data" and data.strip():
            self.data = json.loads(data)
        elif self._in_cell:
            self.rows[-1][-1] += data
        self.text += data

    def row(self, start):
        return next(row[1:] for row in self.rows if row[0].startswith(start))

    def curves(self, key):
        """For each group, its `runs` by name and their `mean`."""
        return next(chart["groups"] for chart in self.data["charts"] if chart["key"] == key)

    @property
    def csv(self):
        address = next(element["href"] for element in self.elements if "download" in element)
        return list(csv.DictReader(io.StringIO(_content(address).decode("utf-8-sig"))))

    @property
    def pictures(self):
        """Each one's levels of colour, from 0 to 15, by its description."""
        images = [element for element in self.elements if element["tag"] == "img"]
        return {image["alt"]: np.array(Image.open(io.BytesIO(_content(image["src"])))) for image in images}


def _content(address):
    return base64.b64decode(address.partition(",")[2])
