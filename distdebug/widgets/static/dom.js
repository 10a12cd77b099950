// Helpers for building the page. Whatever a job wrote gets there as a text node, never as HTML.

const PALETTE_SIZE = 8;

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

export function button(label, onClick) {
  const node = element("button", "dd-button", label);
  node.addEventListener("click", onClick);
  return node;
}

export function labelled(node, label) {
  node.setAttribute("aria-label", label);
  return node;
}

export const rankVariable = (rank) => `--dd-rank-${rank % PALETTE_SIZE}`;

export function rankColour(node, rank) {
  node.style.setProperty("--rank", `var(${rankVariable(rank)})`);
  return node;
}

// Replaces a node's children only if `data` changed, to keep the user's selection and focus. Returns whether it drew.
export function redraw(node, data, children) {
  const key = JSON.stringify(data);
  if (node.drawn === key) return false;
  node.drawn = key;
  const focused = node.contains(document.activeElement);
  if (focused && node !== document.activeElement) node.wanted = document.activeElement.textContent;
  const open = [...node.querySelectorAll("details")].map((each) => each.open);
  node.replaceChildren(...children());
  node.querySelectorAll("details").forEach((each, index) => (each.open = open[index]));
  // A button may go away for a moment, as Step does while the ranks run, so the node holds the focus meanwhile.
  if (focused) {
    node.setAttribute("tabindex", node.tabIndex); // makes it focusable, without changing the order of Tab
    const same = [...node.querySelectorAll("button")].find((each) => each.textContent === node.wanted);
    (same ?? node).focus({ preventScroll: true });
  }
  return true;
}

// The action also runs when the node is first shown, which is when it can first be measured.
export function onResize(node, action) {
  new ResizeObserver(() => requestAnimationFrame(action)).observe(node);
}

export function keepInView(scroller, selector) {
  const target = scroller.querySelector(selector);
  if (!target) return;
  const offset = target.getBoundingClientRect().top - scroller.getBoundingClientRect().top;
  scroller.scrollTop += offset - scroller.clientHeight / 2;
}
