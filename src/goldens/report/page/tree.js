
// Draws a captured model as a tree of modules, with the share of its error budget that each module used.
// This runs after page.js, and uses its `rows` (sorted worst first), its `summary` and its functions.
const MAX_OPEN_CHILDREN = 40; // a model with more children than this starts closed, unless it has a first divergence
const treeModes = [...new Set(rows.filter((row) => row.module).map((row) => row.mode))]
  .sort((left, right) => (right === "eager") - (left === "eager") || order(left, right));

// Return a node of the tree. `own` has the rows of the module itself, and `rows` also has those of the modules inside it.
const newModule = (name, path) => ({ name, path, own: [], rows: [], children: new Map(), began: Infinity });

// Return the root of the tree of modules. Its children are the models, one for each suite and model name.
function buildTree() {
  const root = newModule("", "");
  for (const row of rows.filter((row) => row.module)) {
    const { model, path, began } = row.module;
    const parts = path ? path.split(".") : [];
    let module = root;
    [`${row.case.split("/")[0]}/${model}`, ...parts].forEach((name, depth) => {
      if (!module.children.has(name)) module.children.set(name, newModule(name, parts.slice(0, depth).join(".") || name));
      module = module.children.get(name);
      module.rows.push(row);
      module.began = Math.min(module.began, began);
    });
    module.own.push(row);
  }
  return root;
}

// Return whether `row` is a first divergence: the first and innermost failing module of its suite and mode.
const divergesAt = (row) => summary.divergences.some(([name, mode]) => name === row.case && mode === row.mode);

// Draw the children of `module` in the order in which they ran. The branches that lead to a first divergence start open.
function showChildren(parent, module, depth) {
  const children = [...module.children.values()].sort((left, right) => left.began - right.began);
  for (const child of children) {
    const holder = child.children.size ? add(parent, "details") : parent;
    showModule(add(holder, child.children.size ? "summary" : "div", "", "module"), child, depth);
    if (!child.children.size) continue;
    holder.open = child.rows.some(divergesAt) || (depth === 0 && child.children.size <= MAX_OPEN_CHILDREN);
    showChildren(holder, child, depth + 1);
  }
}

// Fill `line` with the name and class of `module`, and one gauge for each mode. A click on the name filters the list.
function showModule(line, module, depth) {
  const heading = add(line, "span", "", "heading");
  heading.style.setProperty("--depth", depth);
  const name = add(heading, "button", module.name);
  name.title = `Show the cases of ${module.path}`;
  name.onclick = () => {
    applyFilter({ module, cause: null });
    byId("controls").scrollIntoView();
  };
  add(heading, "span", depth && module.own.length ? module.own[0].module.kind : "", "kind");
  if (module.own.some(divergesAt)) add(heading, "span", "first divergence", "label bad first");
  for (const mode of treeModes) {
    // A container module has no case of its whole call, so it shows the worst of the rows inside it.
    const own = module.own.filter((row) => row.mode === mode && row.module.extent !== "between");
    showGauge(add(line, "span"), own.length ? own : module.rows.filter((row) => row.mode === mode), !own.length);
  }
}

// Draw a bar for the largest score among the rows in `gaugeRows` that have the worst label. `gaugeRows` is sorted worst first.
// `isInherited` means that the module has no case of its whole call, so the rows come from inside it.
function showGauge(gauge, gaugeRows, isInherited) {
  gauge.className = `gauge ${gaugeRows.length ? gaugeRows[0].level : "neutral"} ${isInherited ? "inherited" : ""}`;
  const scores = gaugeRows.filter((row) => row.label === gaugeRows[0].label).map((row) => row.score);
  const maxScore = scores.length && !scores.includes(undefined) ? scores.reduce((left, right) => Math.max(left, right)) : undefined;
  const filled = maxScore === undefined ? Number(gaugeRows.some(isProblem)) : Math.min(maxScore, 1);
  add(add(gauge, "span", "", "track"), "span", "", "bar").style.width = `${100 * filled}%`;
  add(gauge, "span", gaugeRows.length ? formatScore(maxScore) || gaugeRows[0].label : "");
  gauge.title = isInherited ? "the worst of the modules inside it" : `${gaugeRows.length} cases`;
}

// Draw the whole tree, and scroll to the first divergence.
function showTree() {
  byId("model").hidden = false;
  const head = add(byId("tree"), "div", "", "module modes");
  add(head, "span", "", "heading");
  for (const mode of treeModes) add(head, "span", mode, "gauge");
  showChildren(byId("tree"), buildTree(), 0);
  const first = byId("tree").querySelector(".first");
  if (first) byId("tree").scrollTop = first.offsetTop - byId("tree").clientHeight / 2;
}

if (treeModes.length) showTree();
