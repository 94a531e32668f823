// Choosing a node of the graph of edges. This follows page.js, and uses its helpers.
const graph = document.getElementById("graph");
const nodes = [...graph.querySelectorAll(".node")];
const cards = new Map([...document.querySelectorAll("[data-card]")].map((card) => [card.dataset.card, card]));

function showCard(name) {
  const card = cards.get(name).cloneNode(true);
  card.removeAttribute("data-card");
  for (const link of card.querySelectorAll("[data-node]")) {
    link.tabIndex = 0;
    link.role = "button";
  }
  document.getElementById("node").replaceChildren(card);
}

// With no name, this brings back the whole drawing.
function highlight(name) {
  for (const node of nodes) node.classList.toggle("picked", node.dataset.node === name);
  for (const edge of graph.querySelectorAll(".edge")) {
    const isOwn = edge.dataset.sender === name || edge.dataset.receiver === name;
    edge.classList.toggle("dimmed", name !== undefined && !isOwn);
  }
}

function chooseNode(name) {
  showCard(name);
  highlight(name);
  const drawn = nodes.find((node) => node.dataset.node === name);
  if (drawn) for (const node of nodes) node.tabIndex = node === drawn ? 0 : -1;
  offer(graph.querySelector(".panel"), name, "Show its edges");
}

graph.addEventListener("click", (event) => {
  if (event.detail > 1) return;
  const name = event.target.closest("[data-node]")?.dataset.node;
  if (name) chooseNode(name);
  else if (event.target.closest("svg")) highlight();
});
graph.addEventListener("keydown", (event) => {
  const name = event.target.dataset.node;
  const step = { ArrowUp: -1, ArrowLeft: -1, ArrowDown: 1, ArrowRight: 1 }[event.key];
  const index = nodes.indexOf(event.target);
  if (event.key === "Escape") {
    highlight();
  } else if (name && (event.key === "Enter" || event.key === " ")) {
    event.preventDefault();
    chooseNode(name);
    // A link in the card has just been replaced, so the focus moves to the new card.
    if (index < 0) graph.querySelector("#node [data-node]")?.focus();
  } else if (step && index >= 0 && nodes[index + step]) {
    event.preventDefault();
    nodes[index + step].focus();
    chooseNode(nodes[index + step].dataset.node);
  }
});

showCard(graph.dataset.first);
nodes.find((node) => node.dataset.node === graph.dataset.first).tabIndex = 0;
