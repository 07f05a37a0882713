const { summary, rows } = JSON.parse(byId("data").textContent);
const { nights, scale } = summary;
const PAGE_ROWS = 100;
const TONES = { regressed: "bad", flaky: "unchecked", failing: "bad", fixed: "good", passing: "good", creeping: "unchecked" };
// Each colour of a cell, and the statuses that have it. They differ in lightness too.
const KEYS = [
  ["passed", "#8fd3a6", ["pass", "xpass"]],
  ["failed", "#c0262d", ["fail", "error", "crash", "timeout"]],
  ["known failure", "#e8923a", ["xfail"]],
  ["skipped or unchecked", "#9aa6b1", ["skip", "missing", "stale", "corrupt"]],
  ["not in the run", "transparent", ["absent"]],
];
const colours = summary.statuses.map((status) => KEYS.find((key) => key[2].includes(status))[1]);
const filter = { text: "", label: "" };
let matching = [];
let first = 0;

const bytes = (text) => Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
const has = (row, label) => (label === "creeping" ? Boolean(row.creep) : row.trend === label);
const rank = (row) => summary.trends.indexOf(row.trend) - (row.creep ? 0.5 : 0);
const duration = (seconds) => (seconds >= 1e-3 ? `${Number((seconds * 1e3).toPrecision(3))} ms` : `${Number((seconds * 1e6).toPrecision(3))} µs`);
const nameOf = (night) => `${night.files.join(", ")} (${night.started}${night.unfinished ? ", unfinished" : ""})`;

// A canvas with a column for each night, and a tooltip for the one under the pointer.
function addColumns(parent, className, describe, draw) {
  const canvas = add(parent, "canvas", "", className);
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = canvas.clientHeight * devicePixelRatio;
  const edge = (number) => Math.round((number * canvas.width) / nights.length);
  const gap = canvas.width / nights.length > 6 ? 1 : 0;
  draw(canvas.getContext("2d"), (number) => [edge(number), Math.max(1, edge(number + 1) - edge(number) - gap)], canvas.height);
  canvas.onmousemove = (event) => {
    const number = Math.min(nights.length - 1, Math.max(0, Math.floor((event.offsetX / canvas.clientWidth) * nights.length)));
    canvas.title = [nameOf(nights[number]), describe(number), ...nights[number].changed.map((text) => `changed: ${text}`)].filter(Boolean).join("\n");
  };
}

function addStrip(parent, colourOf, describe) {
  addColumns(parent, "strip", describe, (context, column, height) => {
    const numbers = nights.map((_, number) => number);
    // Where nights share a pixel, a failure is drawn last.
    for (const number of numbers.sort((a, b) => (colourOf(a) === KEYS[1][1]) - (colourOf(b) === KEYS[1][1]))) {
      const [left, width] = column(number);
      context.fillStyle = colourOf(number);
      context.fillRect(left, 0, width, height);
    }
  });
}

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

function showDetail(line, row) {
  if (line.nextSibling?.className === "detail") return line.nextSibling.remove();
  const detail = Object.assign(document.createElement("tr"), { className: "detail" });
  line.after(detail);
  const words = Object.assign(add(detail, "td"), { colSpan: 3 });
  const charts = add(detail, "td");
  const say = (text) => add(words, "p", text, "note");
  say(`${row.case} is ${row.trend} since ${row.since}`);
  if (!["passing", "failing"].includes(row.trend)) say(`Changed then: ${row.changed?.join("; ") ?? "nothing that a run records"}`);
  if (row.last_judged) say(`Last judged in ${row.last_judged}`);
  if (row.creep) say(`Its share of the budget crept from ${share(row.creep.first)} to ${share(row.creep.latest)}`);
  const decode = (text, value) => [...bytes(text)].map((step) => (step === scale.none ? undefined : value(step)));
  if (row.scores) addTrend(charts, "Budget used by each pass", decode(row.scores, (step) => step / scale.budget), 1, share);
  if (row.times) {
    const times = decode(row.times, (step) => row.time * 2 ** ((step - scale.middle) / scale.doubling));
    addTrend(charts, "Time of a call", times, Math.max(...times.filter(Boolean)), duration);
  }
}

function showRows() {
  const body = byId("courses").tBodies[0];
  body.replaceChildren();
  const lines = matching.slice(first, first + PAGE_ROWS).map((row) => {
    const line = add(body, "tr", "", "row");
    const labels = add(line, "td");
    add(labels, "span", row.trend, `label ${TONES[row.trend]}`);
    if (row.creep) add(labels, "span", "creeping", `label ${TONES.creeping}`);
    add(line, "td", row.case).title = row.case;
    add(line, "td", row.mode);
    line.onclick = () => showDetail(line, row);
    return [add(line, "td"), bytes(row.statuses)];
  });
  // The strips are drawn once the table has its width.
  for (const [cell, statuses] of lines) addStrip(cell, (number) => colours[statuses[number]], (number) => summary.statuses[statuses[number]]);
  byId("changes").replaceChildren();
  addStrip(byId("changes"), (number) => (nights[number].changed.length ? "#4a86c5" : "transparent"), () => "");
  byId("shown").textContent = matching.length ? `${first + 1} to ${first + lines.length} of ${matching.length}` : "Nothing matches";
  byId("previous").disabled = first === 0;
  byId("next").disabled = first + PAGE_ROWS >= matching.length;
}

function narrow(change) {
  Object.assign(filter, change);
  matching = rows.filter((row) => (!filter.label || has(row, filter.label)) && `${row.case} ${row.mode}`.toLowerCase().includes(filter.text));
  for (const button of byId("labels").children) button.ariaPressed = button.value === filter.label;
  first = 0;
  showRows();
}

byId("verdict").textContent = summary.verdict;
byId("headline").textContent = `From ${nameOf(nights[0])} to ${nameOf(nights.at(-1))}. Click a case for its budget and time.`;
for (const note of summary.notes) add(byId("findings"), "li", note);
for (const [name, colour] of KEYS) {
  const key = add(byId("legend"), "span");
  add(key, "i").style.background = colour;
  key.append(name);
}
for (const [label, tone] of Object.entries(TONES)) {
  const count = rows.filter((row) => has(row, label)).length;
  const onclick = () => narrow({ label: filter.label === label ? "" : label });
  if (count) Object.assign(add(byId("labels"), "button", `${count} ${label}`, tone), { value: label, onclick });
}
byId("search").oninput = (event) => narrow({ text: event.target.value.toLowerCase() });
for (const [id, step] of [["previous", -PAGE_ROWS], ["next", PAGE_ROWS]]) {
  byId(id).onclick = () => {
    first += step;
    showRows();
  };
}
rows.sort((a, b) => rank(a) - rank(b));
narrow({});
