// Draws the likely causes at the top of a page. `page_causes` in report/files.py gives their data.
const OPEN_CAUSES = 12; // the smaller causes start hidden

// Append `text` to `parent`, with each part between backticks as code. Every part is set as plain text.
function addSentence(parent, text) {
  text.split(/`([^`]+)`/).forEach((part, index) => (index % 2 ? add(parent, "code", part) : parent.append(part)));
}

// Draw one list of causes. Each gets `rows`, its own rows of the page, smallest first. `choose(cause)` shows those rows.
function showCauses({ heading, items }, allRows, choose) {
  if (!items.length) return;
  const rowOf = new Map(allRows.map((row) => [`${row.mode} ${row.case}`, row]));
  let parent = byId("causes");
  add(parent, "h2", heading);
  items.forEach((cause, index) => {
    if (index === OPEN_CAUSES) {
      parent = add(parent, "details");
      add(parent, "summary", `${items.length - index} more`);
    }
    cause.number = index + 1;
    cause.rows = cause.results.map(([name, mode]) => rowOf.get(`${mode} ${name}`));
    for (const row of cause.rows) row.cause = cause.sentence;
    const line = add(parent, "div", "", `cause ${cause.explained ? "bad" : "neutral"}`);
    const count = add(line, "button", `${cause.rows.length.toLocaleString("en")} ${cause.rows.length > 1 ? "failures" : "failure"}`);
    count.title = "Show these cases";
    count.onclick = () => {
      choose(cause);
      byId("controls").scrollIntoView();
    };
    addSentence(add(line, "p", `${cause.number}. `), cause.sentence);
    add(line, "p", cause.details, "details");
    add(line, "code", cause.repro, "command");
  });
}
