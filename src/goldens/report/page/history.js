// Draws the page of `goldens history`: one line for each case and mode, with one coloured cell for each run.
// report/history_page.py embeds the data as JSON:
//   summary.nights: the runs, oldest first
//   summary.scale:  how a byte encodes a score (the share of the error budget used) or a time
//   rows:           each case's trend, with its `statuses`, `scores` and `times` as base64, one byte for each run
// A case is "creeping" if it passes, but its score has been rising.
const { summary, rows } = JSON.parse(byId("data").textContent);
const { nights: runs, scale } = summary;
const PAGE_ROWS = 100;
const TONES = { regressed: "bad", flaky: "unchecked", failing: "bad", fixed: "good", passing: "good", creeping: "unchecked" };
// The legend: a name, a colour, and the statuses that are drawn in that colour. The colours differ in lightness too.
const LEGEND = [
  ["passed", "#8fd3a6", ["pass", "xpass"]],
  ["failed", "#c0262d", ["fail", "error", "crash", "timeout"]],
  ["known failure", "#e8923a", ["xfail"]],
  ["skipped or unchecked", "#9aa6b1", ["skip", "missing", "stale", "corrupt"]],
  ["not in the run", "transparent", ["absent"]],
];
const colours = summary.statuses.map((status) => LEGEND.find((key) => key[2].includes(status))[1]);
const filter = { text: "", label: "", cause: null };
let matching = []; // the rows that pass the filter
let pageStart = 0; // the index in `matching` of the top row on the page

const decodeBase64 = (text) => Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
// Return whether `row` belongs to the filter button `label`, which is a trend or "creeping".
const hasLabel = (row, label) => (label === "creeping" ? Boolean(row.creep) : row.trend === label);
// A sort key: the worst trend first, and within a trend the creeping cases first.
const rank = (row) => summary.trends.indexOf(row.trend) - (row.creep ? 0.5 : 0);
const duration = (seconds) => (seconds >= 1e-3 ? `${Number((seconds * 1e3).toPrecision(3))} ms` : `${Number((seconds * 1e6).toPrecision(3))} µs`);
const nameOf = (run) => `${run.files.join(", ")} (${run.started}${run.unfinished ? ", unfinished" : ""})`;

// Append a canvas with one column for each run. `describe(index)` gives the tooltip text for a run.
// `draw(context, column, height)` paints the canvas, and `column(index)` gives the left edge and the width of a column.
function addColumns(parent, className, describe, draw) {
  const canvas = add(parent, "canvas", "", className);
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = canvas.clientHeight * devicePixelRatio;
  const edge = (number) => Math.round((number * canvas.width) / runs.length);
  const gap = canvas.width / runs.length > 6 ? 1 : 0;
  draw(canvas.getContext("2d"), (number) => [edge(number), Math.max(1, edge(number + 1) - edge(number) - gap)], canvas.height);
  canvas.onmousemove = (event) => {
    const number = Math.min(runs.length - 1, Math.max(0, Math.floor((event.offsetX / canvas.clientWidth) * runs.length)));
    canvas.title = [nameOf(runs[number]), describe(number), ...runs[number].changed.map((text) => `changed: ${text}`)].filter(Boolean).join("\n");
  };
}

// Append a strip with one coloured cell for each run. `colourOf` and `describe` take the index of a run.
function addStrip(parent, colourOf, describe) {
  addColumns(parent, "strip", describe, (context, column, height) => {
    const numbers = runs.map((_, number) => number);
    // Draw the failures last, so that they stay visible where several runs share one pixel.
    for (const number of numbers.sort((a, b) => (colourOf(a) === LEGEND[1][1]) - (colourOf(b) === LEGEND[1][1]))) {
      const [left, width] = column(number);
      context.fillStyle = colourOf(number);
      context.fillRect(left, 0, width, height);
    }
  });
}

// Append a bar chart of `values`, one for each run, on a scale from 0 to `top`. `show` formats a value.
function addTrend(parent, title, values, top, show) {
  add(parent, "h3", `${title}, from 0 to ${show(top)}`);
  addColumns(parent, "trend", (number) => (values[number] === undefined ? "" : show(values[number])), (context, column, height) => {
    context.fillStyle = "#4a86c5";
    values.forEach((value, number) => {
      const [left, width] = column(number);
      const bar = Math.max(1, (value / top) * height);
      if (value !== undefined) context.fillRect(left, height - bar, width, bar);
    });
  });
}

// Show the details of `row` below its table row `line`, or hide them if they are shown.
function showDetail(line, row) {
  if (line.nextSibling?.className === "detail") return line.nextSibling.remove();
  const detail = Object.assign(document.createElement("tr"), { className: "detail" });
  line.after(detail);
  const words = Object.assign(add(detail, "td"), { colSpan: 3 });
  const charts = add(detail, "td");
  const say = (text) => add(words, "p", text, "note");
  say(`${row.case} is ${row.trend} since ${row.since}`);
  if (!["passing", "failing"].includes(row.trend)) say(`Changed then: ${row.changed?.join("; ") ?? "nothing that a run records"}`);
  if (row.cause) addSentence(say("Likely cause: "), row.cause);
  if (row.last_judged) say(`Last judged in ${row.last_judged}`);
  if (row.creep) say(`Its share of the budget crept from ${formatScore(row.creep.first)} to ${formatScore(row.creep.latest)}`);
  const decode = (text, value) => [...decodeBase64(text)].map((step) => (step === scale.none ? undefined : value(step)));
  if (row.scores) addTrend(charts, "Budget used by each pass", decode(row.scores, (step) => step / scale.budget), 1, formatScore);
  if (row.times) {
    const times = decode(row.times, (step) => row.time * 2 ** ((step - scale.middle) / scale.doubling));
    addTrend(charts, "Time of a call", times, Math.max(...times.filter(Boolean)), duration);
  }
}

// Draw the current page of the matching rows, and the strip that marks the runs in which the environment changed.
function showRows() {
  const body = byId("courses").tBodies[0];
  body.replaceChildren();
  const lines = matching.slice(pageStart, pageStart + PAGE_ROWS).map((row) => {
    const line = add(body, "tr", "", "row");
    const labels = add(line, "td");
    add(labels, "span", row.trend, `label ${TONES[row.trend]}`);
    if (row.creep) add(labels, "span", "creeping", `label ${TONES.creeping}`);
    add(line, "td", row.case).title = row.case;
    add(line, "td", row.mode);
    line.onclick = () => showDetail(line, row);
    return [add(line, "td"), decodeBase64(row.statuses)];
  });
  // The strips are drawn once the table has its width.
  for (const [cell, statuses] of lines) addStrip(cell, (number) => colours[statuses[number]], (number) => summary.statuses[statuses[number]]);
  byId("changes").replaceChildren();
  addStrip(byId("changes"), (number) => (runs[number].changed.length ? "#4a86c5" : "transparent"), () => "");
  byId("shown").textContent = matching.length ? `${pageStart + 1} to ${pageStart + lines.length} of ${matching.length}` : "Nothing matches";
  byId("previous").disabled = pageStart === 0;
  byId("next").disabled = pageStart + PAGE_ROWS >= matching.length;
}

// Merge `change` into the current filter, and show the first page of the rows that match.
function applyFilter(change) {
  Object.assign(filter, change);
  Object.assign(byId("cause"), { hidden: !filter.cause, textContent: filter.cause ? `cause ${filter.cause.number} ×` : "" });
  if (change.cause) byId("search").value = "";
  matching = (filter.cause?.rows ?? rows).filter((row) => (!filter.label || hasLabel(row, filter.label)) && `${row.case} ${row.mode}`.toLowerCase().includes(filter.text));
  for (const button of byId("labels").children) button.ariaPressed = button.value === filter.label;
  pageStart = 0;
  showRows();
}

byId("verdict").textContent = summary.verdict;
byId("headline").textContent = `From ${nameOf(runs[0])} to ${nameOf(runs.at(-1))}. Click a case for its budget and time.`;
for (const causes of summary.causes) showCauses(causes, rows, (cause) => applyFilter({ text: "", label: "", cause }));
byId("cause").onclick = () => applyFilter({ cause: null });
for (const note of summary.notes) add(byId("findings"), "li", note);
for (const [name, colour] of LEGEND) {
  const key = add(byId("legend"), "span");
  add(key, "i").style.background = colour;
  key.append(name);
}
for (const [label, tone] of Object.entries(TONES)) {
  const count = rows.filter((row) => hasLabel(row, label)).length;
  const onclick = () => applyFilter({ label: filter.label === label ? "" : label });
  if (count) Object.assign(add(byId("labels"), "button", `${count} ${label}`, tone), { value: label, onclick });
}
byId("search").oninput = (event) => applyFilter({ text: event.target.value.toLowerCase() });
for (const [id, step] of [["previous", -PAGE_ROWS], ["next", PAGE_ROWS]]) {
  byId(id).onclick = () => {
    pageStart += step;
    showRows();
  };
}
rows.sort((a, b) => rank(a) - rank(b));
applyFilter({});
