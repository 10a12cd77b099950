// Puts the summary and the tabs together.

import { element, labelled } from "./dom.js";
import { fsdpPanel } from "./fsdp.js";
import { logPanel } from "./logs.js";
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
};

// What a panel knows of the widget: its own data, and its own query.
function connection(model, name) {
  const query = () => model.get("queries")[name] ?? {};
  const ask = (changes) => {
    model.set("queries", { ...model.get("queries"), [name]: { ...query(), ...changes } });
    model.save_changes();
  };
  const send = (action, options) => model.send({ action, options });
  return { data: () => model.get(name), query, ask, send, ranks: () => model.get("summary").ranks.length };
}

export function dashboard(model) {
  const names = model.get("shown");
  const select = (name) => {
    model.set("tab", name);
    model.save_changes();
  };
  const tabs = names.map((name, index) => {
    const [label, make] = PANELS[name];
    const panel = make(connection(model, name));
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
    model.on("change:queries", panel.update);
    panel.update();
    return { name, handle, ...panel };
  });
  const showTab = () => {
    for (const { name, handle, node } of tabs) {
      node.hidden = name !== model.get("tab");
      handle.setAttribute("aria-selected", !node.hidden);
      handle.tabIndex = node.hidden ? -1 : 0;
    }
  };
  const showEvidence = (name, ranks) => {
    if (name === "logs") connection(model, name).ask({ ranks, search: "", end: null });
    select(name);
    const { handle, node } = tabs.find((tab) => tab.name === name);
    handle.focus({ preventScroll: true });
    node.scrollIntoView({ block: "nearest" });
  };
  const top = summaryPanel(model, { showEvidence, label: (name) => PANELS[name][0] });
  const list = element("div", "dd-tabs", ...tabs.map(({ handle }) => handle));
  list.setAttribute("role", "tablist");
  const above = names.length > 1 ? [...Object.values(top), list] : [top.title, top.notes];
  const root = element("div", "distdebug", ...above, ...tabs.map(({ node }) => node));
  root.dataset.lmSuppressShortcuts = "true"; // keys typed here are not notebook commands
  model.on("change:tab", showTab);
  showTab();
  return root;
}
