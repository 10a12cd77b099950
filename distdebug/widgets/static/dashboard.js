// Puts the summary and the tabs together.

import { element, labelled } from "./dom.js";
import { fsdpPanel } from "./fsdp.js";
import { logPanel } from "./logs.js";
import { meshPanel } from "./mesh.js";
import { requests, unansweredNotice } from "./requests.js";
import { summaryPanel } from "./summary.js";
import { tablePanel } from "./tables.js";
import { timelinePanel } from "./timeline.js";

const PANELS = {
  logs: ["Logs", logPanel],
  timeline: ["Timeline", timelinePanel],
  collectives: ["Collectives", (tab) => tablePanel(tab, { refreshes: false })],
  stacks: ["Stacks", (tab) => tablePanel(tab, { refreshes: true })],
  fsdp: ["FSDP", fsdpPanel],
  placement: ["Placement", (tab) => tablePanel(tab, { refreshes: true })],
  mesh: ["Mesh", meshPanel],
};

// What a panel knows of the widget: its own data, and its own query.
function connection(model, name, send) {
  const query = () => model.get("queries")[name] ?? {};
  const ask = (changes) => {
    model.set("queries", { ...model.get("queries"), [name]: { ...query(), ...changes } });
    model.save_changes();
  };
  const isAnswered = () => JSON.stringify(model.get("answered")[name] ?? {}) === JSON.stringify(query());
  const summary = () => model.get("summary");
  return { data: () => model.get(name), query, ask, isAnswered, send, summary, ranks: () => summary().ranks.length };
}

export function dashboard(model) {
  const names = model.get("shown");
  const request = requests(model);
  const select = (name) => {
    model.set("tab", name);
    model.save_changes();
  };
  const tabs = names.map((name, index) => {
    const [label, make] = PANELS[name];
    const tab = connection(model, name, request.press);
    const [panel, notice] = [make(tab), unansweredNotice(tab)];
    panel.node.append(notice.node);
    const handle = element("button", "dd-tab", label);
    handle.setAttribute("role", "tab");
    labelled(panel.node, label).setAttribute("role", "tabpanel");
    handle.addEventListener("click", () => select(name));
    handle.addEventListener("keydown", (event) => {
      const target = { ArrowRight: index + 1, ArrowLeft: index - 1, Home: 0, End: -1 }[event.key];
      if (target === undefined) return;
      const next = tabs.at(target % names.length);
      event.preventDefault();
      select(next.name);
      next.handle.focus();
    });
    model.on(`change:${name}`, panel.update);
    for (const { update } of [panel, notice]) model.on("change:queries change:answered", update);
    panel.update();
    return { name, handle, ask: tab.ask, ...panel };
  });
  const showTab = () => {
    for (const { name, handle, node } of tabs) {
      node.hidden = name !== model.get("tab");
      handle.setAttribute("aria-selected", !node.hidden);
      handle.tabIndex = node.hidden ? -1 : 0;
    }
  };
  const shownFor = (evidence) => tabs.find((tab) => tab.name === evidence) ?? tabs[0];
  const showEvidence = (evidence, ranks) => {
    const { name, handle, node, ask } = shownFor(evidence);
    if (name === "logs") ask({ ranks, search: "", end: null });
    select(name);
    handle.focus({ preventScroll: true });
    node.scrollIntoView({ block: "nearest" });
  };
  const top = summaryPanel(model, { showEvidence, label: (evidence) => PANELS[shownFor(evidence).name][0] }, request.press);
  const list = element("div", "dd-tabs", ...tabs.map(({ handle }) => handle));
  list.setAttribute("role", "tablist");
  const panels = tabs.map(({ node }) => node);
  const whole = [...Object.values(top), request.node, list, ...panels];
  const alone = [top.title, ...(names[0] === "fsdp" ? [top.findings] : []), top.notes, ...panels, request.node];
  const root = element("div", "distdebug", ...(names.length > 1 ? whole : alone));
  const showAge = () => root.classList.toggle("dd-superseded", model.get("summary").superseded);
  model.on("change:summary", showAge);
  model.on("comm_live_update", () => root.classList.add("dd-offline"));
  showAge();
  root.dataset.lmSuppressShortcuts = "true"; // keys typed here are not notebook commands
  model.on("change:tab", showTab);
  showTab();
  return root;
}
