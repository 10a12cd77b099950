// Sends button presses to the kernel, and says what still waits for it. A kernel hears nothing while it runs a cell.

import { element } from "./dom.js";

const PATIENCE = 400; // milliseconds, within which an idle kernel answers
const WAITING = "is waiting for the kernel, which is busy until the running cell ends.";

export function requests(model) {
  const node = element("p", "dd-request");
  node.setAttribute("role", "status");
  let pending = null; // the press that the kernel has not finished with
  let timer;
  const show = (text) => {
    clearTimeout(timer);
    node.textContent = text;
    node.parentNode.classList.toggle("dd-pressed", Boolean(text));
  };
  const showLater = (text) => {
    show("");
    timer = setTimeout(() => show(text), PATIENCE);
  };
  const press = (action, options) => {
    if (pending && node.textContent) return;
    pending = action;
    const { run, destructive } = model.get("summary");
    model.send({ action, options, run, cells_ended: model.get("cells_ended") });
    const then = destructive.includes(action) ? " It will then be dropped, so that the cell's work is not lost." : "";
    showLater(`${action} ${WAITING}${then} To end the cell now, use Jupyter's stop button.`);
  };
  const settle = () => {
    pending = null;
    show("");
  };
  model.on("msg:custom", ({ stage }) => pending && (stage === "begun" ? showLater(`${pending} is under way…`) : settle()));
  model.on("comm_live_update", settle);
  return { node, press };
}

// Returns a line that shows while a tab's data is older than what the user has asked of it.
export function unansweredNotice(tab) {
  const node = element("p", "dd-unanswered", `This tab ${WAITING}`);
  let timer;
  node.hidden = true;
  const update = () => {
    clearTimeout(timer);
    if (tab.isAnswered()) node.hidden = true;
    else timer = setTimeout(() => (node.hidden = false), PATIENCE);
  };
  return { node, update };
}
