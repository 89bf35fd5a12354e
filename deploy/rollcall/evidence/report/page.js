const table = document.getElementById("jobs");
const body = table.tBodies[0];
const headings = [...table.tHead.rows[0].cells];
const collator = new Intl.Collator(undefined, { numeric: true });

function sortBy(heading) {
  const sign = heading.ariaSort === "ascending" ? -1 : 1;
  const isNumber = heading.classList.contains("number");
  const keyed = [...body.rows].map((row) => {
    const cell = row.cells[heading.cellIndex];
    return { row, key: isNumber ? cell.dataset.value : cell.textContent };
  });
  // Empty cells go last in either direction.
  keyed.sort((a, b) => !a.key - !b.key || sign * (isNumber ? a.key - b.key : collator.compare(a.key, b.key)));
  body.replaceChildren(...keyed.map(({ row }) => row));
  for (const each of headings) each.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
}

for (const heading of headings) heading.addEventListener("click", () => sortBy(heading));

document.getElementById("filter").addEventListener("input", ({ target }) => {
  const words = target.value.toLowerCase().split(/\s+/);
  for (const row of body.rows) row.hidden = !words.every((word) => row.textContent.toLowerCase().includes(word));
});
