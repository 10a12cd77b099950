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

function rankColour(node, rank) {
  node.style.setProperty("--rank", `var(--dd-rank-${rank % PALETTE_SIZE})`);
  return node;
}

// Redrawing what has not changed would drop the user's selection and focus. Returns whether it drew.
function redraw(node, data, children) {
  const key = JSON.stringify(data);
  if (node.drawn === key) return false;
  node.drawn = key;
  node.replaceChildren(...children());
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
