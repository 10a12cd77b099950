// The top of the dashboard: the ranks, the findings and the buttons.

import { button, element, rankColour, redraw } from "./dom.js";

// Every second piece of a text is code.
const spans = (pieces) => pieces.map((piece, index) => (index % 2 ? element("code", "", piece) : piece));
const doing = ({ what, where }) => (where ? `${what} at ${where}` : what);

function findingCard({ severity, title, summary, evidence, hint, tab, ranks, past }, tabs) {
  const headline = element("button", "dd-headline", `${past ? "Before the interrupt" : title}: `, ...spans(summary));
  headline.title = `Show the evidence in ${tabs.label(tab)}`;
  const head = element("div", "dd-finding-head", headline, element("span", "dd-evidence", `${tabs.label(tab)} ›`));
  head.addEventListener("click", () => tabs.showEvidence(tab, ranks));
  const blocks = evidence.map((it) => (it.spans ? element("p", "", ...spans(it.spans)) : element("pre", "", it.preformatted)));
  const advice = hint ? element("p", "", element("b", "", "Try: "), ...spans(hint)) : "";
  // The evidence speaks of ranks that are waiting, which they no longer are.
  const body = past ? [element("details", "", element("summary", "", "How the ranks stood then"), ...blocks)] : blocks;
  return element("div", `dd-finding dd-${past ? "past" : severity}`, head, ...body, advice);
}

function findingCards(findings, tabs) {
  const [first = "", ...rest] = findings.map((finding) => findingCard(finding, tabs));
  const more = element("summary", "", `${rest.length} more finding${rest.length > 1 ? "s" : ""}`);
  return rest.length ? [first, element("details", "", more, ...rest)] : [first];
}

function rankChips(ranks, groups) {
  const chip = (rank, ...details) => {
    const { state, progress, blamed } = ranks[rank];
    const node = element("span", `dd-chip dd-${state}${blamed ? " dd-blamed" : ""}`, element("b", "", `${rank}`), ...details);
    node.title = [`rank ${rank}: ${doing(ranks[rank])}`, ...progress].join(", ");
    return rankColour(node, rank);
  };
  const small = (...parts) => element("small", "", parts.filter(Boolean).join(" · "));
  const alone = ranks.flatMap(({ what, where, progress }, rank) =>
    groups.some((group) => group.ranks.includes(rank)) ? [] : chip(rank, element("span", "", what), small(where, ...progress)),
  );
  const grouped = groups.map((group) => {
    const caption = element("p", "", element("b", "", group.who), `: ${doing(group)}`, small(...group.progress));
    return element("div", "dd-crowd", caption, ...group.ranks.map((rank) => chip(rank)));
  });
  return [element("div", "dd-chips", ...alone), ...grouped];
}

export function summaryPanel(model, tabs, press) {
  const names = ["title", "ranks", "preface", "findings", "notes", "actions"];
  const parts = Object.fromEntries(names.map((name) => [name, element("div", `dd-${name}`)]));
  parts.title.setAttribute("role", "status");
  const draw = (name, data, children) => redraw(parts[name], data, children);
  const update = ({ offline } = {}) => {
    const { title, status, ranks, groups, preface, findings, load, disabled } = model.get("summary");
    const gone = offline ? ["The kernel is gone, so this is how the job last stood. To read its recording, run ", load, "."] : [];
    const word = offline && ["running", "paused", "hung"].includes(status) ? `was ${status}` : status;
    const notes = [...model.get("summary").notes, model.get("problem"), gone].filter((pieces) => pieces.length);
    const actions = offline ? [] : model.get("summary").actions;
    draw("title", [title, word], () => [element("span", `dd-status dd-${status}`, word), element("span", "", title)]);
    draw("ranks", [ranks, groups], () => rankChips(ranks, groups));
    draw("preface", preface, () => (preface ? [element("pre", "", preface)] : []));
    draw("findings", findings, () => findingCards(findings, tabs));
    draw("notes", notes, () => notes.map((note) => element("p", "", ...spans(note))));
    const control = (action) => Object.assign(button(action, () => press(action)), { disabled: disabled.includes(action) });
    draw("actions", [actions, disabled], () => actions.map(control));
  };
  model.on("change:summary", () => update());
  model.on("change:problem", () => update());
  model.on("comm_live_update", () => update({ offline: true }));
  update();
  return parts;
}
