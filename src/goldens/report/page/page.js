// Draws the HTML report of a run or a diff. report/files.py embeds the data as JSON:
//   summary: the fields of Table in report/table.py, without its rows
//   rows:    one Row for each result or change; a field that has its default value is absent
//   edges:   the upper edges of the bins of a failure's histogram
// A row's `label` is its status or kind of change, and its `level` is one of LEVELS.
const { summary, edges, rows } = JSON.parse(document.getElementById("data").textContent);
const PAGE_ROWS = 100;
const LEVELS = ["unchecked", "bad", "neutral", "good"]; // worst first
const labels = Object.keys(summary.counts);
const filter = { text: "", mode: "", label: "", cause: null, cell: null, module: null };
let matching = []; // the rows that pass the filter
let pageStart = 0; // the index in `matching` of the top row on the page

// Return the sorted distinct values of one field of the rows.
const unique = (key) => [...new Set(rows.map((row) => row[key] || ""))].sort();
const isProblem = (row) => LEVELS.indexOf(row.level) < 2;

// Fill in the header: the verdict, the likely causes, the findings and the environment.
function showSummary() {
  document.title = `${summary.title}: ${summary.verdict}`;
  byId("title").textContent = summary.title;
  byId("heading").textContent = summary.heading;
  Object.assign(byId("verdict"), { textContent: summary.verdict, className: ["good", "bad", "unchecked"][summary.exit_code] });
  const headline = ["device", "chip", "torch", "torch_npu", "cann", "stand_in", "old", "new", "versions"];
  byId("headline").textContent = headline.filter((key) => key in summary.facts).map((key) => `${key} ${summary.facts[key]}`).join("  ·  ");
  showCauses(summary.causes, rows, (cause) => applyFilter({ text: "", mode: "", label: "", cell: null, module: null, cause }));
  for (const text of [...summary.problems, ...summary.findings]) add(byId("findings"), "li", text);
  if (summary.policy_lines) add(byId("findings").lastChild, "pre", summary.policy_lines);
  for (const [key, value] of Object.entries(summary.facts)) {
    add(byId("facts"), "dt", key);
    add(byId("facts"), "dd", value);
  }
}

// Return the name of the op of `row`. A program goes by its module's class, or by the ops that it calls.
const opOf = (row) => row.op_title || row.op || "";

// Draw the grid of ops by dtypes. Each cell counts its problems and its rows, and a click filters the list to that cell.
function showGrid() {
  const dtypes = unique("dtype");
  const byOp = new Map(); // rows come worst first, so ops do too
  for (const row of rows.filter((row) => row.op)) {
    if (!byOp.has(opOf(row))) byOp.set(opOf(row), new Map());
    const cells = byOp.get(opOf(row));
    const cell = cells.get(row.dtype || "") || { level: row.level, total: 0, problems: 0 };
    if (cell.level === "neutral" && row.level === "good") cell.level = "good";
    cell.total += 1;
    cell.problems += isProblem(row);
    cells.set(row.dtype || "", cell);
  }
  byId("overview").hidden = !byOp.size;
  const head = add(byId("grid"), "tr");
  for (const text of ["", ...dtypes.map((dtype) => dtype || "no dtype")]) add(head, "th", text);
  for (const [op, cells] of byOp) {
    const line = add(byId("grid"), "tr");
    add(line, "th", op);
    for (const dtype of dtypes) {
      const holder = add(line, "td");
      const cell = cells.get(dtype);
      if (!cell) continue;
      const button = add(holder, "button", cell.problems ? `${cell.problems} of ${cell.total}` : cell.total, cell.level);
      button.onclick = () => applyFilter({ cell: { op, dtype } });
    }
  }
}

// Set up the search box, the choice of mode, one filter button for each label, and the page buttons.
function showControls() {
  const modes = unique("mode").filter(Boolean);
  byId("mode").hidden = modes.length < 2;
  for (const mode of ["", ...modes]) add(byId("mode"), "option", mode || "all modes").value = mode;
  for (const label of labels) {
    const button = add(byId("labels"), "button", `${summary.counts[label]} ${label}`, rows.find((row) => row.label === label).level);
    button.value = label;
    button.onclick = () => applyFilter({ label: filter.label === label ? "" : label });
  }
  byId("search").oninput = (event) => applyFilter({ text: event.target.value.toLowerCase() });
  byId("mode").onchange = (event) => applyFilter({ mode: event.target.value });
  byId("cause").onclick = () => applyFilter({ cause: null });
  byId("cell").onclick = () => applyFilter({ cell: null });
  byId("module").onclick = () => applyFilter({ module: null });
  byId("previous").onclick = () => showPage(pageStart - PAGE_ROWS);
  byId("next").onclick = () => showPage(pageStart + PAGE_ROWS);
}

// Merge `change` into the current filter, and show the first page of the rows that match.
function applyFilter(change) {
  const { text, mode, label, cause, cell, module } = Object.assign(filter, change);
  if (change.cause) byId("search").value = byId("mode").value = "";
  matching = (cause?.rows ?? module?.rows ?? rows).filter((row) =>
    (!mode || row.mode === mode) && (!label || row.label === label) &&
    (!cell || (opOf(row) === cell.op && (row.dtype || "") === cell.dtype)) &&
    (!text || `${row.case} ${row.op || ""} ${row.op_title || ""} ${row.message || ""}`.toLowerCase().includes(text)));
  for (const button of byId("labels").children) button.setAttribute("aria-pressed", button.value === label);
  Object.assign(byId("cause"), { hidden: !cause, textContent: cause ? `cause ${cause.number} ×` : "" });
  Object.assign(byId("cell"), { hidden: !cell, textContent: cell ? `${cell.op} ${cell.dtype} ×` : "" });
  Object.assign(byId("module"), { hidden: !module, textContent: module ? `${module.path} ×` : "" });
  showPage(0);
}

// Show one page of the matching rows, from index `start`. If its first row is a problem, that row starts open.
function showPage(start) {
  pageStart = start;
  const body = byId("rows").tBodies[0];
  body.replaceChildren();
  const page = matching.slice(pageStart, pageStart + PAGE_ROWS);
  page.forEach((row, index) => showRow(body, row, index === 0 && isProblem(row)));
  byId("shown").textContent = page.length ? `${pageStart + 1} to ${pageStart + page.length} of ${matching.length}` : "nothing matches";
  byId("previous").disabled = pageStart === 0;
  byId("next").disabled = pageStart + PAGE_ROWS >= matching.length;
}

// Append `row` to the table `body`. A click or Enter shows and hides its details; `open` shows them at once.
function showRow(body, row, open) {
  const line = add(body, "tr", "", `row ${row.level}`);
  add(add(line, "td"), "span", row.label, "label");
  for (const text of [row.case, row.mode, formatScore(row.score), row.message || (row.notes || [])[0]]) add(line, "td", text || "").title = text || "";
  let detail = null;
  line.tabIndex = 0;
  line.onclick = () => {
    if (detail) detail.remove();
    detail = detail ? null : line.insertAdjacentElement("afterend", detailOf(row));
  };
  line.onkeydown = (event) => event.key === "Enter" && line.onclick();
  if (open) line.onclick();
}

// Return a table row with the details of `row`: its message, its notes, charts of each failure, and its log.
function detailOf(row) {
  const line = Object.assign(document.createElement("tr"), { className: "detail" });
  const cell = Object.assign(add(line, "td"), { colSpan: 5 });
  add(cell, "pre", [`${row.case}  ${row.op || ""}`, row.message].filter(Boolean).join("\n"));
  if (row.cause) addSentence(add(cell, "p", "likely cause: ", "note"), row.cause);
  for (const note of row.notes || []) add(cell, "p", note, "note");
  if (row.catches !== undefined) {
    add(cell, "p", `its golden is sure to catch ${row.catches ? `a relative error of ${row.catches}` : "any difference"}`, "note");
  }
  for (const failure of row.failures || []) {
    const charts = add(cell, "div", "", "charts");
    if (failure.error_map) drawMap(add(charts, "div"), failure);
    if (failure.histogram) drawHistogram(add(charts, "div"), failure.histogram);
  }
  if (row.log) add(cell, "pre", row.log);
  return line;
}

// Draw where the wrong elements of a tensor are. Each digit of `error_map` is their density in one area, from 0 to 9.
function drawMap(parent, { tensor, error_map }) {
  add(parent, "h3", `Where ${tensor} is wrong: the last axis across, the others down`);
  const canvas = Object.assign(add(parent, "canvas", "", "map"), { width: error_map[0].length, height: error_map.length });
  const pen = canvas.getContext("2d");
  error_map.forEach((digits, y) => [...digits].forEach((digit, x) => {
    pen.fillStyle = `rgba(208, 40, 48, ${digit === "0" ? 0 : 0.4 + digit / 15})`;
    pen.fillRect(x, y, 1, 1);
  }));
}

// Draw `counts`, the number of a tensor's elements in each bin of scores. Bins above 1 are outside the error budget.
function drawHistogram(parent, counts) {
  add(parent, "h3", "Elements by budget used (heights are logarithmic)");
  const chart = add(parent, "div", "", "histogram");
  const tallest = Math.log1p(Math.max(...counts));
  const name = (edge) => (edge <= 1 ? `${100 * edge}%` : `${edge}×`);
  counts.forEach((count, index) => {
    const column = add(chart, "div", count || "", edges[index] <= 1 ? "good" : "bad");
    add(column, "div", "", "bar").style.height = `${(62 * Math.log1p(count)) / tallest}px`;
    add(column, "div", index < edges.length ? `≤ ${name(edges[index])}` : "more");
  });
}

// Sort the rows worst first: problems before other rows, and then in the order of `labels`.
const rank = (row) => (isProblem(row) ? 0 : 100) + labels.indexOf(row.label);
const order = (left, right) => (left < right ? -1 : left > right ? 1 : 0);
rows.sort((left, right) => rank(left) - rank(right) || order(left.case, right.case) || order(right.mode, left.mode));
showSummary();
showGrid();
showControls();
applyFilter({});
