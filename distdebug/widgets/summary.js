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
  title.title = "Show the evidence";
  title.addEventListener("click", () => showEvidence(tab, ranks));
  return element("div", `dd-finding dd-${severity}`, title, ...rest.map(block));
}

function rankChip([state, detail, progress], rank, compact) {
  const chip = element("span", `dd-chip dd-${state}`, element("b", "", `${rank}`));
  if (!compact) chip.append(detail, element("small", "", progress));
  chip.title = `rank ${rank}: ${detail} ${progress}`;
  return rankColour(chip, rank);
}

function summaryPanel(model, showEvidence) {
  const names = ["title", "ranks", "scene", "findings", "notes", "actions"];
  const parts = Object.fromEntries(names.map((name) => [name, element("div", `dd-${name}`)]));
  parts.title.setAttribute("role", "status");
  const draw = (name, data, children) => redraw(parts[name], data, children);
  const update = () => {
    const { title, status, ranks, scene, findings, actions } = model.get("summary");
    const notes = [...model.get("summary").notes, model.get("problem")].filter(Boolean);
    // With many ranks, only those in an unusual state are spelled out.
    const isUsual = (state) => ranks.length > 12 && ranks.filter(([other]) => other === state).length > 4;
    const cards = () => findings.map((each) => findingCard(each, showEvidence));
    const more = (rest) => element("details", "", element("summary", "", `${rest.length} more`), ...rest);
    draw("title", [title, status], () => [element("span", `dd-status dd-${status}`, status), title]);
    draw("ranks", ranks, () => ranks.map((each, rank) => rankChip(each, rank, isUsual(each[0]))));
    draw("scene", scene, () => (scene ? [element("pre", "", scene)] : []));
    draw("findings", findings, () => (findings.length > 1 ? [cards()[0], more(cards().slice(1))] : cards()));
    draw("notes", notes, () => notes.map((note) => element("p", "", ...prose(note))));
    draw("actions", actions, () => actions.map((action) => button(action, () => model.send({ action }))));
  };
  model.on("change:summary", update);
  model.on("change:problem", update);
  update();
  return parts;
}
