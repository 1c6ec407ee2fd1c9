// Sorts and filters the tables of tracks. All rows are in the page, so it reads without this too.
for (const section of document.querySelectorAll(".tracks")) {
  const body = section.querySelector("tbody");
  const headings = [...section.querySelectorAll("th")];
  const rows = [...body.rows].map((row) => {
    const cells = [...row.cells].map((cell) => cell.textContent.trim());
    return { row, cells, words: [cells[1], cells[2], cells.at(-1)].join(" ").toLowerCase() };
  });
  const tools = section.querySelector(".tools");
  const collator = new Intl.Collator("en", { numeric: true });

  const show = () => {
    const wanted = (tools?.querySelector("input").value ?? "").toLowerCase().split(/\s+/);
    const found = rows.filter(({ words }) => wanted.every((word) => words.includes(word)));
    body.replaceChildren();
    for (const { row } of found) body.append(row);
    section.querySelector(".scroll").scrollTop = 0;
    if (tools) tools.querySelector("output").value = `${found.length.toLocaleString("en")} shown`;
  };

  const number = (text) => {
    const value = parseFloat(text.replace(/[,<>]/g, ""));
    const nudge = { "<": -0.01, ">": 0.01 }[text[0]] ?? 0;
    return Number.isNaN(value) ? -Number.MAX_VALUE : value + nudge;
  };

  headings.forEach((heading, at) => {
    heading.addEventListener("click", () => {
      const rising = heading.ariaSort ? heading.ariaSort === "descending" : at < 3;
      const isText = heading.classList.contains("text");
      const compare = isText ? collator.compare : (a, b) => number(a) - number(b);
      rows.sort((a, b) => (rising ? 1 : -1) * compare(a.cells[at], b.cells[at]));
      for (const other of headings) other.ariaSort = null;
      heading.ariaSort = rising ? "ascending" : "descending";
      show();
    });
  });

  if (tools) {
    tools.hidden = false;
    tools.addEventListener("input", show);
  }
}
