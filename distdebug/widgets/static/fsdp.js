// The FSDP tab: units by ranks, the state diagram, a slider and the step buttons.

import { button, element, keepInView, labelled, onResize, rankColour, redraw } from "./dom.js";

const SVG = "http://www.w3.org/2000/svg";

// The libraries have different names for the same phase, which gets the same colour in all of them.
function phase(state) {
  if (state.includes("POST")) return "post";
  if (state.includes("PRE")) return "pre";
  return state.startsWith("FORWARD") ? "forward" : state === "IDLE" ? "idle" : "other";
}

function shape(tag, attributes, ...children) {
  const node = document.createElementNS(SVG, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function diagram(cycle, latest) {
  const [unit, before, after] = latest ?? ["", "", "IDLE"];
  const centres = [[170, 78], [170, 20], [68, 140], [272, 140]];
  const arrows = [
    [0, 1, "M158 64 V38"],
    [1, 0, "M182 34 V60"],
    [0, 2, "M135 92 L92 123"],
    [2, 3, "M132 140 H204"],
    [3, 0, "M250 126 L208 95"],
  ];
  const head = (name) =>
    shape(
      "marker",
      { id: `dd-head-${name}`, viewBox: "0 0 6 6", refX: 4, refY: 3, markerWidth: 5, markerHeight: 5, orient: "auto" },
      shape("path", { d: "M0 0 L6 3 L0 6z", class: `dd-head-${name}` }),
    );
  const edges = arrows.map(([from, to, d]) => {
    const name = cycle[from] === before && cycle[to] === after ? "lit" : "plain";
    return shape("path", { d, class: `dd-edge dd-edge-${name}`, "marker-end": `url(#dd-head-${name})` });
  });
  const nodes = cycle.map((state, index) => {
    const [x, y] = centres[index];
    return shape(
      "g",
      { class: `dd-node dd-${phase(state)}${state === after ? " dd-lit" : ""}` },
      shape("rect", { x: x - 64, y: y - 14, width: 128, height: 28, rx: 14 }),
      shape("text", { x, y: y + 4 }, state),
    );
  });
  const picture = shape("svg", { viewBox: "0 0 340 160", role: "img" }, head("lit"), head("plain"), ...edges, ...nodes);
  const caption = latest ? `${unit}: ${before} → ${after}` : "Every unit starts in IDLE";
  return [labelled(picture, caption), element("p", "dd-caption", caption), element("p", "dd-caption", "● holds its full parameters")];
}

// With many ranks, a cell has a short word for its state, and its memory is a strip along its foot.
const isCompact = (frame) => frame.ranks > 4;
const SHORT = { idle: "", forward: "fwd", pre: "pre", post: "post", other: "…" };

function gridRows(frame) {
  const compact = isCompact(frame);
  const withBar = (node, share) => {
    node.style.setProperty("--share", `${100 * share}%`);
    return node;
  };
  const spanning = (node, colSpan) => Object.assign(node, { colSpan });
  const cells = (cell, unit, rank) => {
    if (!cell) return [spanning(element("td", ""), compact ? 1 : 2)];
    const { state, unsharded, changed, skipped, held, share } = cell;
    const word = skipped && state === "IDLE" ? (compact ? "skip" : "skipped") : compact ? SHORT[phase(state)] : state;
    const classes = `dd-cell dd-${phase(state)}${changed ? " dd-changed" : ""}${skipped ? " dd-skipped" : ""}`;
    const node = element("td", classes, word, unsharded ? " ●" : "");
    node.title = `${unit.label} on rank ${rank}: ${state}, ${unsharded ? "unsharded" : "sharded"}, holds ${held}`;
    return compact ? [withBar(node, share)] : [node, withBar(element("td", "dd-memory", held), share)];
  };
  const heads = Array.from({ length: frame.ranks }, (_, rank) =>
    rankColour(spanning(element("th", "dd-rank-head", compact ? `${rank}` : `rank ${rank}`), compact ? 1 : 2), rank),
  );
  const totals = frame.totals.flatMap(([total, ranks]) =>
    compact
      ? spanning(element("td", "", ranks > 1 ? `${total} each` : total), ranks)
      : Array.from({ length: ranks }, () => [element("td", ""), element("td", "", total)]).flat(),
  );
  return [
    element("tr", "dd-heads", element("th", "", "unit"), ...heads),
    ...frame.units.map((unit) =>
      element("tr", "", element("th", "", unit.label), ...unit.cells.flatMap((cell, rank) => cells(cell, unit, rank))),
    ),
    element("tr", "dd-totals", element("th", "", "held in all"), ...totals),
  ];
}

const menu = (label) => labelled(element("select", "dd-button"), label);
const fill = (node, choices) => redraw(node, choices, () => choices.map(([value, text]) => new Option(text, value)));

function controls(tab) {
  const send = (action, options) => {
    tab.ask({ position: null });
    tab.send(action, options);
  };
  const count = labelled(element("input", "dd-button dd-count"), "Transitions to step");
  Object.assign(count, { type: "number", min: 1, value: 1 });
  const [who, unit, state] = ["Ranks to step", "Unit to run to", "State to run to"].map(menu);
  const step = () => send("Step", { count: Number(count.value), ranks: who.value ? Number(who.value) : null });
  const until = (label, event) => button(label, () => send("Until", { event }));
  const node = element(
    "fieldset",
    "dd-controls",
    element("div", "dd-bar", button("Step", step), count, who, button("Resume", () => send("Resume"))),
    element(
      "div",
      "dd-bar",
      button("Run until", () => send("Until", { unit: unit.value || null, state: state.value || null })),
      unit,
      state,
      until("Next collective", "collective"),
      until("Next optimizer step", "optimizer"),
      until("First divergence", "divergence"),
    ),
  );
  const update = (frame) => {
    node.disabled = frame.status !== "paused";
    node.hidden = !["paused", "running"].includes(frame.status) || !frame.units.length;
    fill(who, [["", "all ranks"], ...Array.from({ length: frame.ranks }, (_, rank) => [`${rank}`, `rank ${rank}`])]);
    fill(unit, [["", "any unit"], ...frame.units.map(({ label }) => [label, label])]);
    fill(state, [["", "any state"], ...[...frame.cycle, "UNSHARDED"].map((name) => [name, name])]);
  };
  return { node, update };
}

export function fsdpPanel(tab) {
  const [sentence, picture, place] = ["sentence", "diagram", "place"].map((name) => element("div", `dd-${name}`));
  sentence.setAttribute("role", "status");
  const grid = element("table", "dd-grid");
  const scroller = element("div", "dd-scroller", grid);
  const slider = Object.assign(labelled(element("input", "dd-slider"), "History"), { type: "range", min: 0 });
  const moved = () => tab.ask({ position: slider.value === slider.max ? null : Number(slider.value) });
  slider.addEventListener("input", moved);
  // JupyterLab cancels what the arrow keys do by default.
  slider.addEventListener("keydown", (event) => {
    const change = { ArrowLeft: -1, ArrowDown: -1, ArrowRight: 1, ArrowUp: 1 }[event.key];
    if (!change) return;
    event.preventDefault();
    event.stopPropagation();
    slider.stepUp(change);
    moved();
  });
  const parting = element("div", "dd-bar dd-parting");
  const buttons = controls(tab);
  const history = element("div", "dd-bar", slider, place);
  const body = element("div", "", element("div", "dd-machine", scroller, picture), history);
  const update = () => {
    const frame = tab.data();
    if (!frame.units) return;
    const position = Math.min(tab.query().position ?? frame.length, frame.length);
    body.hidden = !frame.units.length;
    redraw(sentence, frame.sentences, () => frame.sentences.map((text) => element("p", "", text)));
    redraw(picture, [frame.cycle, frame.latest], () => (frame.cycle.length ? diagram(frame.cycle, frame.latest) : []));
    parting.hidden = !frame.parting;
    const goThere = () => button("Show it", () => tab.ask({ position: frame.parting.number }));
    redraw(parting, frame.parting, () => (frame.parting ? [element("b", "", frame.parting.text), goThere()] : []));
    grid.classList.toggle("dd-compact", isCompact(frame));
    if (redraw(grid, frame.units, () => gridRows(frame))) keepInView(scroller, ".dd-changed");
    Object.assign(slider, { max: frame.length, value: position });
    place.textContent = `transition ${position} of ${frame.length}`;
    buttons.update(frame);
  };
  onResize(scroller, () => keepInView(scroller, ".dd-changed"));
  return { node: element("div", "", parting, sentence, body, buttons.node), update };
}
