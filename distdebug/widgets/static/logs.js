// The Logs tab.

import { button, element, labelled, onResize, rankColour, redraw } from "./dom.js";

const ESCAPE = /\x1b\[([0-9;]*)m/;
const COMMAND = -1; // stands for a rank, in the logs of a watched command
const ANSI_NAMES = ["black", "red", "green", "yellow", "blue", "magenta", "cyan", "white"];

function indexedColour(index) {
  if (index < 16) return `var(--dd-ansi-${ANSI_NAMES[index % 8]})`;
  if (index >= 232) return `rgb(${Array(3).fill(8 + 10 * (index - 232))})`;
  const level = (step) => (step ? 55 + 40 * step : 0);
  return `rgb(${[36, 6, 1].map((unit) => level(Math.floor((index - 16) / unit) % 6))})`;
}

function applyCodes(style, text) {
  const codes = text.split(";").map(Number);
  while (codes.length) {
    const code = codes.shift();
    const property = (code >= 40 && code <= 49) || code >= 100 ? "backgroundColor" : "color";
    if (code === 0) style = {};
    else if (code === 1 || code === 22) style.fontWeight = code === 1 ? "bold" : "";
    else if (code === 3 || code === 23) style.fontStyle = code === 3 ? "italic" : "";
    else if (code === 4 || code === 24) style.textDecoration = code === 4 ? "underline" : "";
    else if (code === 39 || code === 49) style[property] = "";
    else if (code === 38 || code === 48) {
      style[property] = codes.shift() === 5 ? indexedColour(codes.shift()) : `rgb(${codes.splice(0, 3)})`;
    } else if ((code >= 30 && code <= 47) || (code >= 90 && code <= 107)) {
      style[property] = indexedColour(code % 10);
    }
  }
  return style;
}

function coloured(text) {
  let style = {};
  return text.split(ESCAPE).flatMap((piece, index) => {
    if (index % 2) style = applyCodes(style, piece);
    if (index % 2 || !piece) return [];
    const span = element("span", "", piece);
    Object.assign(span.style, style);
    return [span];
  });
}

export function logPanel(tab) {
  const { ask } = tab;
  const asked = () => ({ ranks: [], search: "", end: null, ...tab.query() });
  const choose = (rank, adding) => {
    const { ranks } = asked();
    const toggled = ranks.includes(rank) ? ranks.filter((other) => other !== rank) : [...ranks, rank];
    ask({ ranks: adding ? toggled : [rank], end: null });
  };
  const all = button("All ranks", () => ask({ ranks: [], end: null }));
  const choices = [];
  const choiceOf = (rank) => {
    const choice = button(`${rank}`, (event) => choose(rank, event.shiftKey || event.ctrlKey || event.metaKey));
    choice.title = `Only rank ${rank}; shift-click to add it to those shown`;
    choice.classList.add("dd-rank-choice");
    return rankColour(choice, rank);
  };
  const command = button("Command", (event) => choose(COMMAND, event.shiftKey || event.ctrlKey || event.metaKey));
  command.title = "Only what the command's other processes wrote";
  const search = labelled(element("input", "dd-search"), "Search logs");
  Object.assign(search, { type: "search", placeholder: "Search logs", value: asked().search });
  let typing;
  let searched = search.value;
  search.addEventListener("input", () => {
    clearTimeout(typing);
    typing = setTimeout(() => ask({ search: (searched = search.value), end: null }), 200);
  });
  const follow = Object.assign(element("input", ""), { type: "checkbox" });
  follow.addEventListener("change", () => ask({ end: follow.checked ? null : tab.data().end }));
  const earlier = button("Earlier lines", () => ask({ end: tab.data().earlier }));
  const lines = element("div", "dd-lines");
  lines.tabIndex = 0;
  lines.setAttribute("role", "log");
  lines.addEventListener("wheel", (event) => {
    if (event.deltaY < 0 && follow.checked && lines.scrollTop > 0) ask({ end: tab.data().end });
  });

  onResize(lines, () => follow.checked && (lines.scrollTop = lines.scrollHeight));
  const update = () => {
    const query = asked();
    const page = { rows: [], ...tab.data() };
    // The ranks of a watched command may join after the panel is made.
    while (choices.length < tab.ranks()) {
      choices.push(choiceOf(choices.length));
      command.before(choices.at(-1));
    }
    all.setAttribute("aria-pressed", !query.ranks.length);
    choices.forEach((choice, rank) => choice.setAttribute("aria-pressed", query.ranks.includes(rank)));
    command.hidden = !page.has_command;
    command.setAttribute("aria-pressed", query.ranks.includes(COMMAND));
    if (query.search !== searched) search.value = searched = query.search; // a click on a finding clears it
    follow.checked = !query.end;
    earlier.disabled = !page.earlier;
    // A busy kernel answers only when its cell ends, so filter what is already here meanwhile.
    const needle = query.search.toLowerCase();
    const fits = ([, ranks, text]) =>
      (!query.ranks.length || ranks.some((rank) => query.ranks.includes(rank))) &&
      text.replace(new RegExp(ESCAPE, "g"), "").toLowerCase().includes(needle);
    const rows = tab.isAnswered() ? page.rows : page.rows.filter(fits);
    const partial = needle ? "Only the lines on this page have been searched so far." : "The lines have not been read yet.";
    const remark = tab.isAnswered() ? (rows.length ? "" : page.empty) : needle || !rows.length ? partial : "";
    const line = ([label, ranks, text]) => {
      const gutter = element("span", "dd-gutter", label);
      if (ranks.length === 1 && ranks[0] >= 0) rankColour(gutter, ranks[0]);
      return element("div", "dd-line", gutter, element("span", "dd-text", ...coloured(text)));
    };
    if (redraw(lines, [rows, remark], () => [...rows.map(line), remark ? element("div", "dd-empty", remark) : ""])) {
      requestAnimationFrame(() => (lines.scrollTop = lines.scrollHeight));
    }
  };
  const bar = element("div", "dd-bar", all, command, search, earlier, element("label", "", follow, "Follow"));
  return { node: element("div", "", bar, lines), update };
}
