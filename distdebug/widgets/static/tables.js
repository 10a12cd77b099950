// The tabs that are tables or text: Collectives, Stacks and Placement.

import { button, element, keepInView, onResize, redraw } from "./dom.js";

export function table({ title, header, rows, marked }) {
  const line = (tag, cells, className) => element("tr", className, ...cells.map((cell) => element(tag, "", cell)));
  const body = rows.map((row, index) => line("td", row, marked.includes(index) ? "dd-marked" : ""));
  return [element("p", "dd-table-title", title), element("table", "dd-table", line("th", header, "dd-heads"), ...body)];
}

export function tablePanel(tab, { refreshes }) {
  const body = element("div", "dd-scroller");
  body.tabIndex = 0;
  const refresh = button("Refresh", () => tab.ask({ asked: Date.now() }));
  const update = () => {
    const { tables = [], text = "" } = tab.data();
    if (redraw(body, tab.data(), () => [...tables.flatMap(table), element("pre", "", text)])) {
      keepInView(body, ".dd-marked");
    }
  };
  onResize(body, () => keepInView(body, ".dd-marked"));
  return { node: element("div", "", ...(refreshes ? [element("div", "dd-bar", refresh)] : []), body), update };
}
