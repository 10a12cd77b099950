// The Mesh tab: the ranks by dimension, coloured by the slice that each holds of the chosen tensor.

import { element, labelled, redraw } from "./dom.js";
import { table } from "./tables.js";

const MOST_LISTED = 200;
const LABELLED_SHARE = { height: 1 / 12, width: 1 / 6 };

// Steps of the golden angle keep neighbouring slices far apart, however many there are.
function paint(node, index) {
  node.dataset.slice = index;
  node.style.setProperty("--slice", `hsl(${(205 + index * 137.5) % 360} 65% 50%)`);
  return node;
}

function rankCell(rank, slices) {
  const index = slices.findIndex(([ranks]) => ranks.includes(rank));
  const text = index < 0 ? (slices.length ? "not held" : "") : slices[index][1];
  const cell = element("td", "dd-mesh-rank", element("b", "", `${rank}`), element("small", "", text));
  cell.title = `rank ${rank}${text && `: ${text}`}`;
  return index < 0 ? cell : paint(cell, index);
}

function gridNodes({ title, columns, blocks }, slices) {
  const heads = (labels) => labels.map((label) => element("th", "", label));
  const block = ([label, rows]) => {
    const line = ([name, ranks]) => element("tr", "", ...heads([name]), ...ranks.map((rank) => rankCell(rank, slices)));
    const top = element("tr", "", ...heads(["", ...columns]));
    return element("table", "dd-mesh-block", element("caption", "", label), top, ...rows.map(line));
  };
  return [element("p", "dd-table-title", title), element("div", "dd-mesh-blocks", ...blocks.map(block))];
}

function picture(slices) {
  const boxes = slices.map(([ranks, text, [top, left, height, width]], index) => {
    const holders = ranks.length > 4 ? `${ranks.length} ranks` : `rank${ranks.length > 1 ? "s" : ""} ${ranks.join(", ")}`;
    const fits = height >= LABELLED_SHARE.height && width >= LABELLED_SHARE.width;
    const box = paint(element("div", "", fits ? holders : ""), index);
    for (const [side, share] of Object.entries({ top, left, height, width })) box.style[side] = `${100 * share}%`;
    box.title = `${text} on ${holders}`;
    box.hidden = !height || !width;
    return box;
  });
  // Tensors that ranks hold apart from each other would be drawn on top of each other.
  const covered = slices.reduce((sum, [, , [, , height, width]]) => sum + height * width, 0);
  return covered > 1.001 ? [] : [labelled(element("div", "dd-mesh-picture", ...boxes), "The tensor's slices")];
}

export function meshPanel(tab) {
  let chosen = null;
  const [grids, detail] = [element("div", "dd-mesh-grids"), element("div", "dd-mesh-detail")];
  const [list, tables] = [element("div", "dd-scroller dd-mesh-list"), element("div", "dd-scroller")];
  const search = labelled(element("input", "dd-search"), "Find a tensor");
  search.placeholder = "Find a parameter or a DTensor";
  const bar = element("div", "dd-bar", search);
  const node = element("div", "dd-mesh", grids, element("div", "dd-mesh-tensors", element("div", "", bar, list), detail), tables);

  const row = (tensor, current) => {
    const [name, kind, placements] = tensor;
    const pick = element("button", "dd-mesh-name", name);
    pick.setAttribute("aria-pressed", tensor === current);
    const cells = [pick, kind, placements].map((cell) => element("td", "", cell));
    const line = element("tr", tensor === current ? "dd-mesh-chosen" : "", ...cells);
    line.addEventListener("click", () => ((chosen = name + kind), update()));
    return line;
  };
  const update = () => {
    const { grids: meshes = [], tensors = [], cuts = [], groups, modules, left_out: leftOut = 0 } = tab.data();
    const found = tensors.filter(([name]) => name.includes(search.value));
    const current = found.find(([name, kind]) => name + kind === chosen) ?? found.find((it) => cuts[it[3]].length > 1) ?? found[0];
    const slices = current ? cuts[current[3]] : [];
    const more = Math.max(found.length - MOST_LISTED, 0) + leftOut;
    const none = tensors.length ? "No name matches." : "No model has been called or sharded yet.";
    const remark = found.length ? (more ? `${more} more are not listed.` : "") : none;
    bar.hidden = !tensors.length;
    redraw(grids, [meshes, slices], () => meshes.flatMap((mesh) => gridNodes(mesh, slices)));
    redraw(list, [found, current, remark], () => [
      element("table", "dd-table", ...found.slice(0, MOST_LISTED).map((tensor) => row(tensor, current))),
      element("p", "", remark),
    ]);
    const legend = "Point at a slice to see who holds it.";
    const described = () => [element("p", "dd-table-title", current[0]), ...picture(slices), element("p", "", legend)];
    redraw(detail, [current, slices], () => (current ? described() : []));
    redraw(tables, [groups, modules], () => [modules, groups].filter((each) => each?.rows.length).flatMap(table));
  };
  search.addEventListener("input", update);
  node.addEventListener("pointerover", (event) => {
    const slice = event.target.closest("[data-slice]")?.dataset.slice;
    for (const each of node.querySelectorAll("[data-slice]")) each.classList.toggle("dd-mesh-lit", each.dataset.slice === slice);
  });
  return { node, update };
}
