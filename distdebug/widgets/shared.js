// Everything that a job wrote reaches the page through textContent, never as HTML.

const PALETTE_SIZE = 8;

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

function button(label, onClick) {
  const node = element("button", "dd-button", label);
  node.addEventListener("click", onClick);
  return node;
}

// [0, 1, 2, 5] -> "ranks 0-2, 5"
function who(ranks) {
  const firsts = ranks.filter((rank) => !ranks.includes(rank - 1));
  const lasts = ranks.filter((rank) => !ranks.includes(rank + 1));
  const runs = firsts.map((first, index) => (first === lasts[index] ? `${first}` : `${first}-${lasts[index]}`));
  return `rank${ranks.length > 1 ? "s" : ""} ${runs.join(", ")}`;
}

function rankColour(node, rank) {
  node.style.setProperty("--rank", `var(--dd-rank-${rank % PALETTE_SIZE})`);
  return node;
}

// Redrawing what has not changed would drop the user's selection and focus. Returns whether it drew.
function redraw(node, data, children) {
  const key = JSON.stringify(data);
  if (node.drawn === key) return false;
  node.drawn = key;
  const focused = node.contains(document.activeElement);
  if (focused && node !== document.activeElement) node.wanted = document.activeElement.textContent;
  const open = node.querySelector("details")?.open;
  node.replaceChildren(...children());
  if (open) node.querySelector("details")?.setAttribute("open", "");
  // A button may go away for a moment, as Step does while the ranks run, so the node holds the focus meanwhile.
  if (focused) {
    if (!node.hasAttribute("tabindex")) node.tabIndex = -1;
    const same = [...node.querySelectorAll("button")].find((each) => each.textContent === node.wanted);
    (same ?? node).focus({ preventScroll: true });
  }
  return true;
}

// Also fires when a node is first shown, which is when it can first be measured.
function onResize(node, action) {
  new ResizeObserver(() => requestAnimationFrame(action)).observe(node);
}

function keepInView(scroller, selector) {
  const target = scroller.querySelector(selector);
  if (!target) return;
  const offset = target.getBoundingClientRect().top - scroller.getBoundingClientRect().top;
  scroller.scrollTop += offset - scroller.clientHeight / 2;
}
