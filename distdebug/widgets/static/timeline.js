// The Timeline tab. A zoom or a pan redraws at once with the data at hand, and then asks Python for finer data.

import { button, element, labelled, onResize, redraw } from "./dom.js";
import { GUTTER, describePoint, drawTimeline, geometry } from "./plot.js";

export function timelinePanel(tab) {
  const canvas = element("canvas", "dd-canvas");
  canvas.tabIndex = 0;
  canvas.setAttribute("role", "application");
  labelled(canvas, "Timeline. Plus and minus zoom, the arrow keys pan, and 0 shows all.");
  const [tip, legend, notes] = ["tip", "legend", "timeline-notes"].map((name) => element("div", `dd-${name}`));
  let bounds = tab.query().bounds ?? null;
  let at, asking;
  notes.append("Reading the recording…");
  const update = () => {
    const data = tab.data();
    if (!data.lanes || !canvas.clientWidth) return;
    if (bounds && bounds[1] > data.total + 1e-6) return view(0, Infinity); // the job was restarted
    at = geometry(data, bounds, canvas.clientWidth);
    drawTimeline(canvas, data, at);
    canvas.dataset.seconds = at.end - at.start;
    redraw(notes, data.notes, () => data.notes.map((note) => element("p", "", note)));
    redraw(legend, data.phases, () =>
      Object.entries(data.phases).map(([kind, name]) => {
        const key = element("span", "", name);
        key.style.setProperty("--phase", `var(--dd-phase-${kind})`);
        return key;
      }),
    );
  };
  const view = (start, span) => {
    const { total } = tab.data();
    const left = Math.max(0, Math.min(start, total - span));
    bounds = span >= total ? null : [left, left + span];
    update();
    clearTimeout(asking);
    asking = setTimeout(() => tab.ask({ bounds }), 150);
  };
  const zoom = (factor, around = (at.start + at.end) / 2) =>
    view(around - (around - at.start) * factor, Math.max((at.end - at.start) * factor, 1e-4));
  const pan = (pixels) => view(at.time(GUTTER + pixels), at.end - at.start);
  const keys = { "+": () => zoom(0.5), "=": () => zoom(0.5), "-": () => zoom(2) };
  Object.assign(keys, { ArrowLeft: () => pan(-80), ArrowRight: () => pan(80), 0: () => view(0, Infinity) });
  canvas.addEventListener("keydown", (event) => {
    if (!keys[event.key] || !at || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    keys[event.key]();
  });
  canvas.addEventListener("wheel", (event) => {
    // The plain wheel scrolls the notebook, until the canvas has been clicked.
    if (!at || (!event.ctrlKey && document.activeElement !== canvas)) return;
    event.preventDefault();
    zoom(Math.exp(event.deltaY / 400), at.time(event.offsetX));
  });
  canvas.addEventListener("pointerdown", (event) => canvas.setPointerCapture(event.pointerId));
  canvas.addEventListener("dblclick", (event) => at && zoom(0.25, at.time(event.offsetX)));
  canvas.addEventListener("pointermove", (event) => {
    if (!at) return;
    const dragging = canvas.hasPointerCapture(event.pointerId);
    if (dragging) pan(-event.movementX);
    tip.textContent = dragging ? "" : describePoint(tab.data(), at, event.offsetX, event.offsetY);
    // The cell's output clips whatever leaves it.
    const left = Math.min(event.offsetX + 12, canvas.clientWidth - tip.offsetWidth);
    const fits = event.offsetY + 16 + tip.offsetHeight < at.height;
    const top = fits ? event.offsetY + 16 : event.offsetY - 8 - tip.offsetHeight;
    Object.assign(tip.style, { left: `${Math.max(left, 0)}px`, top: `${top}px` });
  });
  canvas.addEventListener("pointerleave", () => (tip.textContent = ""));
  onResize(canvas, update);
  new MutationObserver(() => setTimeout(update, 300)).observe(document.body, { attributeFilter: ["data-jp-theme-name"] });
  const labels = { "Zoom in": "+", "Zoom out": "-", "Show all": "0" };
  const buttons = Object.entries(labels).map(([label, key]) => button(label, () => at && keys[key]()));
  buttons[0].title = "Or double-click, or Ctrl and the wheel. Drag to pan.";
  const bar = element("div", "dd-bar", ...buttons, legend);
  return { node: element("div", "", bar, element("div", "dd-plot", canvas, tip), notes), update };
}
