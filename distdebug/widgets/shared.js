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

function panel(...children) {
  const root = element("div", "distdebug", ...children);
  root.dataset.lmSuppressShortcuts = "true"; // keys typed here are not notebook commands
  return root;
}
