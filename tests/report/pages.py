"""Reads a report with the standard library's parser."""

from html.parser import HTMLParser


class Page(HTMLParser):
    """`tables` and `text` are keyed by each section's id or class."""

    def __init__(self, html):
        super().__init__()
        self.elements, self.tables, self.text = [], {}, {}
        self._section, self._row = "", None
        self.feed(html if isinstance(html, str) else html.read_text(encoding="utf-8"))
        self.text = {name: " ".join(text.split()) for name, text in self.text.items()}
        self.tables = {
            name: [[" ".join(cell.split()) for cell in row] for row in rows]
            for name, rows in self.tables.items()
        }

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.elements.append((self._section, tag, attributes))
        if tag == "section":
            self._section = attributes.get("id") or attributes["class"]
        elif tag == "tr":
            self._row = None
        elif tag == "td":
            if self._row is None:
                self._row = []
                self.tables.setdefault(self._section, []).append(self._row)
            self._row.append("")

    def handle_endtag(self, tag):
        if tag == "table":
            self._row = None
        elif tag == "section":
            self._section = ""

    def handle_data(self, data):
        self.text[self._section] = self.text.get(self._section, "") + data
        if self._row:
            self._row[-1] += data
