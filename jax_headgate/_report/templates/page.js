"use strict";
// Users' text only ever reaches the page through textContent.
const { affected, examples } = JSON.parse(document.getElementById("data").textContent);
const table = document.getElementById("effects");
const headings = [...table.tHead.rows[0].cells].map((cell) => cell.textContent);
const rows = [...table.tBodies[0].rows];
const effectColumn = Number(table.dataset.effectColumn);
const panel = document.getElementById("panel");
const tip = document.getElementById("tip");
const bar = document.getElementById("bar");
const unsort = document.getElementById("unsort");

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function cellsOf(row) {
  return [...rows[row].cells].map((cell) => cell.textContent);
}

// The panel

function token([position, text, remark]) {
  const shown = [element("span", text.replaceAll("\n", "\u21b5"), "token"), element("sub", position)];
  return remark ? [...shown, ` (${remark})`] : shown;
}

function attention([query, keys]) {
  const line = element("div", "from ", "attention");
  const from = element("span", "", "key");
  from.append(...token(query));
  line.append(from, " it attends to");
  for (const [key, weight] of keys) {
    const item = element("span", "", "key");
    item.style.setProperty("--weight", weight);
    item.append(...token(key), ` ${Math.round(100 * weight)}%`);
    line.append(" ", item);
  }
  if (!keys.length) line.append(" no token above 2%");
  return line;
}

function fillPanel(row) {
  const [name, ...facts] = cellsOf(row);
  document.getElementById("chosen").textContent = name;
  const entries = facts.map((fact, index) => (fact ? [element("dt", headings[index + 1]), element("dd", fact)] : []));
  document.getElementById("facts").replaceChildren(...entries.flat());

  const list = document.getElementById("affected");
  if (!list) return;
  document.getElementById("of-attention").hidden = !affected[row].some(([, , lines]) => lines.length);
  const items = affected[row].map(([example, effect, lines]) => {
    const [number, prompt, baseline] = examples[example];
    const item = element("li", "");
    item.append(element("b", effect), element("span", ` row ${number}, ${baseline}`, "hint"));
    item.append(element("div", prompt, "prompt"), ...lines.map(attention));
    return item;
  });
  if (!items.length) items.push(element("li", "This is an estimate, so it has no values for single examples."));
  list.replaceChildren(...items);
}

function choose(row) {
  for (const old of document.querySelectorAll(".chosen")) {
    old.classList.remove("chosen");
    old.removeAttribute("aria-selected");
  }
  for (const now of document.querySelectorAll(`[data-row="${row}"]`)) {
    now.classList.add("chosen");
    if (now.tagName === "TD") now.setAttribute("aria-selected", "true");
    makeStop(now.querySelector("button") ?? now);
  }
  fillPanel(row);
}

// A reader's choice never moves the page, though the panel may be above `target` and change its height.
function chooseAt(target) {
  const top = target.getBoundingClientRect().top;
  choose(target.dataset.row);
  scrollBy(0, target.getBoundingClientRect().top - top);
  const cells = cellsOf(target.dataset.row);
  offer(panel, `${cells[0]}: ${cells[effectColumn]}`, "Show details");
}

// On a narrow screen, a panel may be out of sight. A bar then names the choice, and leads to the panel.

let offered;

function offer(target, text, action) {
  offered = target;
  bar.firstElementChild.textContent = text;
  bar.lastElementChild.textContent = action;
  const heading = target.querySelector("h2, h3").getBoundingClientRect();
  bar.hidden = heading.top >= 0 && heading.bottom < innerHeight - 60;
}

bar.addEventListener("click", (event) => {
  if (event.detail > 1) return; // The bar may have appeared under the first half of a double click.
  bar.hidden = true;
  offered.scrollIntoView();
});

function showTip(target) {
  const cell = target.closest(".heatmap [data-row]");
  tip.hidden = !cell;
  if (!cell) return;
  const cells = cellsOf(cell.dataset.row);
  const interval = cells[headings.indexOf("95% interval")];
  const lines = [`${cells[0]}: ${cells[effectColumn]}`, interval && `95% interval: ${interval}`];
  tip.textContent = [...lines, cells[headings.indexOf("Note")]].filter(Boolean).join("\n");
  const box = cell.getBoundingClientRect();
  const room = document.documentElement.clientWidth - tip.offsetWidth - 4;
  const above = box.top - tip.offsetHeight - 6;
  tip.style.left = `${Math.max(4, Math.min(box.left, room))}px`;
  tip.style.top = `${above < 0 ? box.bottom + 6 : above}px`;
}

// Sorting

function showOrder(sorted, words, heading, direction) {
  for (const other of table.tHead.rows[0].cells) other.removeAttribute("aria-sort");
  heading?.setAttribute("aria-sort", direction);
  document.getElementById("order").textContent = `${words}.`;
  unsort.disabled = !heading;
  table.tBodies[0].append(...sorted);
}

function sortBy(heading) {
  const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  const direction = sign > 0 ? "ascending" : "descending";
  const sorted = [...rows].sort((first, second) => {
    const [a, b] = [first.cells[heading.cellIndex], second.cells[heading.cellIndex]];
    if (!a.dataset.key) return sign * a.textContent.localeCompare(b.textContent);
    const [x, y] = [Number(a.dataset.key), Number(b.dataset.key)];
    return isNaN(x) - isNaN(y) || sign * (x - y); // Rows without a number go last either way.
  });
  showOrder(sorted, `Sorted by ${heading.textContent.toLowerCase()}, ${direction}`, heading, direction);
}

unsort.addEventListener("click", () => showOrder(rows, unsort.textContent));

// The keyboard. Each heatmap, and the table's body, is one stop of the Tab key. Tab changes no choice; the arrows do.

function linesOf(group) {
  const stops = group.matches(".heatmap") ? "td" : "td button";
  return [...group.rows].slice(1).map((row) => [...row.querySelectorAll(stops)]);
}

function makeStop(target) {
  target.closest("table").querySelector('tbody [tabindex="0"]')?.setAttribute("tabindex", "-1");
  target.tabIndex = 0;
}

function move(event) {
  const group = event.target.closest("tbody")?.closest("#effects, .heatmap");
  if (!group || event.altKey || event.metaKey) return;
  const lines = linesOf(group);
  const y = lines.findIndex((line) => line.includes(event.target));
  if (y < 0) return;
  const x = lines[y].indexOf(event.target);
  const wholeGroup = event.ctrlKey || group === table;
  const step = {
    ArrowLeft: [y, x - 1],
    ArrowRight: [y, x + 1],
    ArrowUp: [y - 1, x],
    ArrowDown: [y + 1, x],
    Home: [wholeGroup ? 0 : y, 0],
    End: [wholeGroup ? lines.length - 1 : y, lines[y].length - 1],
    Enter: [y, x],
    " ": [y, x],
  }[event.key];
  if (!step) return;
  event.preventDefault();
  const next = lines[step[0]]?.[step[1]];
  if (!next) return;
  makeStop(next);
  next.focus();
  const target = next.closest("[data-row]");
  if (target) chooseAt(target);
}

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") tip.hidden = bar.hidden = true;
  else move(event);
});
document.addEventListener("focusin", (event) => showTip(event.target));
document.addEventListener("mouseover", (event) => showTip(event.target));
document.addEventListener("scroll", () => (tip.hidden = true), true);
document.addEventListener("click", (event) => {
  showTip(event.target); // A tap is the only hover that a phone has.
  const heading = event.target.closest("#effects th");
  const target = event.target.closest("[data-row]");
  if (heading) sortBy(heading);
  if (target && event.detail < 2) chooseAt(target);
});

// Whatever is wider than the screen says so.
for (const holder of document.querySelectorAll(".scroll")) {
  const cue = element("p", "Scroll sideways to see all of this \u2192", "hint cue on-screen");
  const update = () => (cue.hidden = holder.scrollWidth <= holder.clientWidth + 1);
  holder.before(cue);
  update();
  addEventListener("resize", update);
}

if (rows.length) {
  for (const group of [...document.querySelectorAll(".heatmap"), table]) {
    const stops = linesOf(group).flat();
    for (const stop of stops) stop.tabIndex = -1;
    makeStop(stops[0]);
  }
  choose(table.dataset.first);
}
