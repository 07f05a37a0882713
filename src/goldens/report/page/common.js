"use strict";
const byId = (id) => document.getElementById(id);
const share = (score) => (score === undefined ? "" : score < 10 ? `${Math.round(100 * score)}%` : `${Number(score.toPrecision(3))}×`);

// Users' text only ever becomes text nodes.
function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

