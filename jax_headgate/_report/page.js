"use strict";
// Users' text only ever reaches the page through textContent.
const { affected, examples } = JSON.parse(document.getElementById("data").textContent);
const table = document.getElementById("effects");
const rows = [...table.tBodies[0].rows];
const tip = document.getElementById("tip");

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function choose(row) {
  for (const old of document.querySelectorAll(".chosen")) old.classList.remove("chosen");
  for (const now of document.querySelectorAll(`[data-row="${row}"]`)) now.classList.add("chosen");
  document.getElementById("chosen").textContent = rows[row].cells[0].textContent;
  const items = affected[row].map(([example, effect]) => {
    const [number, prompt, baseline] = examples[example];
    const item = element("li", "");
    item.append(element("b", effect), element("span", ` row ${number}, baseline ${baseline}`, "hint"));
    item.append(element("div", prompt, "prompt"));
    return item;
  });
  if (!items.length) items.push(element("li", "This estimate has no values for single prompts."));
  document.getElementById("affected").replaceChildren(...items);
}

function showTip(event) {
  const cell = event.target.closest(".heatmap [data-row]");
  tip.hidden = !cell;
  if (!cell) return;
  const [name, effect, interval, ...rest] = [...rows[cell.dataset.row].cells].map((c) => c.textContent);
  tip.textContent = `${name}: ${effect}\n95% interval: ${interval}\n${rest.at(-1)}`.trim();
  const box = cell.getBoundingClientRect();
  const room = document.documentElement.clientWidth - tip.offsetWidth - 4;
  const above = box.top - tip.offsetHeight - 6;
  tip.style.left = `${Math.max(4, Math.min(box.left, room))}px`;
  tip.style.top = `${above < 0 ? box.bottom + 6 : above}px`;
}

function sortBy(heading) {
  const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const sorted = [...rows].sort((first, second) => {
    const [a, b] = [first.cells[heading.cellIndex], second.cells[heading.cellIndex]];
    if (!a.dataset.key) return sign * a.textContent.localeCompare(b.textContent);
    const [x, y] = [Number(a.dataset.key), Number(b.dataset.key)];
    return isNaN(x) - isNaN(y) || sign * (x - y); // Rows without a number go last either way.
  });
  table.tBodies[0].append(...sorted);
}

document.addEventListener("mouseover", showTip);
document.addEventListener("scroll", () => (tip.hidden = true), true);
document.addEventListener("click", (event) => {
  showTip(event); // A tap is the only hover that a phone has.
  const heading = event.target.closest("#effects th");
  const target = event.target.closest("[data-row]");
  if (heading) sortBy(heading);
  if (!target) return;
  choose(target.dataset.row);
  if (table.contains(target)) document.getElementById("prompts").scrollIntoView({ block: "nearest" });
});
if (rows.length) choose(0);
