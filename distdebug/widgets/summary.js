// The top of the dashboard: the ranks, the findings and the buttons.

function prose(text) {
  return text.split(/`([^`\n]+)`/).map((piece, index) => (index % 2 ? element("code", "", piece) : piece));
}

function findingCard([severity, text, tab, ranks], showEvidence) {
  const [headline, ...rest] = text.split("\n\n");
  const block = (paragraph) => {
    if (/^ {2}/m.test(paragraph)) return element("pre", "", paragraph);
    if (!paragraph.startsWith("Try: ")) return element("p", "", ...prose(paragraph));
    return element("p", "", element("b", "", "Try: "), ...prose(paragraph.slice(5)));
  };
  const title = element("button", "dd-headline", ...prose(headline));
  const link = element("span", "dd-evidence", `${PANELS[tab][0]} ›`);
  title.title = `Show the evidence in ${PANELS[tab][0]}`;
  const head = element("div", "dd-finding-head", title, link);
  head.addEventListener("click", () => showEvidence(tab, ranks));
  return element("div", `dd-finding dd-${severity}`, head, ...rest.map(block));
}

function rankChip([state, detail, progress], rank, blamed, compact) {
  const chip = element("span", `dd-chip dd-${state}`, element("b", "", `${rank}`));
  const [what, where] = detail.split(/ at (.*)/);
  if (!compact) chip.append(element("span", "", what), element("small", "", [where, progress].filter(Boolean).join(" · ")));
  chip.classList.toggle("dd-blamed", blamed.includes(rank));
  chip.title = `rank ${rank}: ${detail}${progress && `, ${progress}`}`;
  return rankColour(chip, rank);
}

// With many ranks, those that are blamed or in a rare state are spelled out, and the rest share a caption.
function rankChips(ranks, blamed) {
  const chip = (compact) => (rank) => rankChip(ranks[rank], rank, blamed, compact);
  const all = [...ranks.keys()];
  const singled = (rank) => blamed.length <= 4 && blamed.includes(rank);
  // Running ranks are in and out of waits all the time, and the chips must not jump with them.
  const moving = ranks.some(([state]) => state === "running");
  const caption = (rank) => (moving && ranks[rank][0] === "waiting" ? "running" : ranks[rank][1]);
  const crowds = [...new Set(all.map(caption))]
    .map((text) => [text, all.filter((rank) => !singled(rank) && caption(rank) === text)])
    .filter(([, members]) => ranks.length > 12 && members.length > 4);
  const alone = all.filter((rank) => !crowds.some(([, members]) => members.includes(rank)));
  const crowd = ([text, members]) => {
    const step = ranks[members[0]][2].split(" · ").filter((part) => members.every((n) => ranks[n][2].includes(part)));
    const line = element("p", "", element("b", "", who(members)), `: ${text}`, element("small", "", step.join(" · ")));
    return element("div", "dd-crowd", line, ...members.map(chip(true)));
  };
  return [element("div", "dd-chips", ...alone.map(chip(false))), ...crowds.map(crowd)];
}

function summaryPanel(model, showEvidence) {
  const names = ["title", "ranks", "scene", "findings", "notes", "actions"];
  const parts = Object.fromEntries(names.map((name) => [name, element("div", `dd-${name}`)]));
  parts.title.setAttribute("role", "status");
  const draw = (name, data, children) => redraw(parts[name], data, children);
  let offline = false;
  const update = () => {
    const { title, status, ranks, blamed, scene, findings } = model.get("summary");
    const gone = offline && "The kernel is gone, so this is how the job last stood.";
    const notes = [...model.get("summary").notes, model.get("problem"), gone].filter(Boolean);
    const actions = offline ? [] : model.get("summary").actions;
    const cards = () => findings.map((each) => findingCard(each, showEvidence));
    const more = (rest) => element("details", "", element("summary", "", `${rest.length} more finding${rest.length > 1 ? "s" : ""}`), ...rest);
    draw("title", [title, status], () => [element("span", `dd-status dd-${status}`, status), title]);
    draw("ranks", [ranks, blamed], () => rankChips(ranks, blamed));
    draw("scene", scene, () => (scene ? [element("pre", "", scene)] : []));
    draw("findings", findings, () => (findings.length > 1 ? [cards()[0], more(cards().slice(1))] : cards()));
    draw("notes", notes, () => notes.map((note) => element("p", "", ...prose(note))));
    draw("actions", actions, () => actions.map((action) => button(action, () => model.send({ action }))));
  };
  model.on("change:summary", () => {
    offline = false;
    update();
  });
  model.on("change:problem", update);
  model.on("comm_live_update", () => {
    offline = true;
    update();
  });
  update();
  return parts;
}
