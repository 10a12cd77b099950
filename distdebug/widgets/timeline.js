// The Timeline tab: lanes and tracks on one canvas. It redraws at once on zoom and pan, then asks for finer data.

const GUTTER = 64;
const TRACK_HEIGHT = 58;
const AXIS_HEIGHT = 22;

function duration(seconds) {
  return seconds >= 1 ? `${seconds.toFixed(2)} s` : `${(seconds * 1000).toPrecision(3)} ms`;
}

function tickStep(span, width) {
  const rough = (span * 90) / width;
  const power = 10 ** Math.floor(Math.log10(rough));
  return power * [1, 2, 5, 10].find((factor) => power * factor >= rough);
}

function geometry(data, bounds, width) {
  const [start, end] = bounds ?? [0, data.total];
  const lane = Math.max(7, Math.min(26, Math.floor(320 / data.lanes.length)));
  const lanesEnd = 14 + lane * data.lanes.length;
  const scale = (width - GUTTER - 8) / (end - start);
  return {
    start,
    end,
    lane,
    lanesEnd,
    width,
    height: lanesEnd + TRACK_HEIGHT * data.tracks.length + AXIS_HEIGHT,
    x: (t) => GUTTER + (t - start) * scale,
    time: (x) => start + (x - GUTTER) / scale,
  };
}

function drawLanes(pen, data, at, colour) {
  data.lanes.forEach((segments, rank) => {
    const top = 14 + rank * at.lane;
    pen.fillStyle = colour("--dd-faint");
    if (rank % Math.ceil(13 / at.lane) === 0) pen.fillText(`rank ${rank}`, 8, top + at.lane / 2 + 4);
    pen.fillStyle = colour(`--dd-rank-${rank % PALETTE_SIZE}`);
    pen.fillRect(0, top + 1, 4, at.lane - 2);
    for (const [kind, from, to] of segments) {
      const [left, right] = [Math.max(at.x(from), GUTTER), Math.min(at.x(to), at.width)];
      if (right < left) continue;
      const [y, height] = kind === "span" ? [0, 0.16] : [0.2, 0.7];
      pen.fillStyle = colour(`--dd-phase-${kind}`);
      pen.fillRect(left, top + y * at.lane, Math.max(right - left, 0.5), height * at.lane);
    }
  });
}

function drawTrack(pen, track, top, at, colour) {
  const values = track.series.flatMap(({ points }) => points.map(([, value]) => value).filter((v) => v !== null));
  const peak = values.reduce((a, b) => Math.max(a, b), track.unit === "%" ? 100 : 0) || 1;
  const bottom = top + TRACK_HEIGHT - 4;
  pen.fillStyle = colour("--dd-border");
  pen.fillRect(GUTTER, bottom, at.width, 1);
  pen.fillStyle = colour("--dd-faint");
  pen.fillText(track.title + (values.length ? "" : ": not available"), GUTTER, top + 14);
  if (values.length) pen.fillText(`${Number(peak.toPrecision(3))} ${track.unit}`, 2, top + 26);
  pen.save();
  pen.beginPath();
  pen.rect(GUTTER, top, at.width, TRACK_HEIGHT);
  pen.clip();
  for (const { rank, points } of track.series) {
    pen.strokeStyle = pen.fillStyle = colour(rank === null ? "color" : `--dd-rank-${rank % PALETTE_SIZE}`);
    pen.beginPath();
    points.forEach(([t, value], index) => {
      if (value === null) return; // a gap, not a zero
      const [x, y] = [at.x(t), bottom - (value / peak) * (TRACK_HEIGHT - 26)];
      pen[index && points[index - 1][1] !== null ? "lineTo" : "moveTo"](x, y);
      if (points.length < 60) pen.fillRect(x - 1.5, y - 1.5, 3, 3);
    });
    pen.stroke();
  }
  pen.restore();
}

function drawTimeline(canvas, data, at) {
  const style = getComputedStyle(canvas);
  const colour = (name) => style.getPropertyValue(name);
  Object.assign(canvas, { width: at.width * devicePixelRatio, height: at.height * devicePixelRatio });
  canvas.style.height = `${at.height}px`;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  Object.assign(pen, { font: `11px ${style.fontFamily}`, lineWidth: 1.5 });
  const step = tickStep(at.end - at.start, at.width);
  for (let tick = Math.ceil(at.start / step); tick * step <= at.end; tick++) {
    pen.fillStyle = "rgba(128, 128, 128, 0.18)";
    pen.fillRect(at.x(tick * step), 14, 1, at.height - AXIS_HEIGHT - 14);
    pen.fillStyle = colour("--dd-faint");
    pen.fillText(`${Number((tick * step).toPrecision(8))} s`, at.x(tick * step) - 6, at.height - 6);
  }
  drawLanes(pen, data, at, colour);
  data.tracks.forEach((track, index) => drawTrack(pen, track, at.lanesEnd + index * TRACK_HEIGHT, at, colour));
  pen.fillStyle = "#e0484c";
  for (const [t] of data.marks.filter(([t]) => t >= at.start && t <= at.end)) {
    pen.fillRect(at.x(t) - 1, 2, 2, at.height - AXIS_HEIGHT);
    pen.fill(new Path2D(`M${at.x(t) - 6} 0 h12 l-6 10z`));
  }
}

function describePoint(data, at, x, y) {
  const t = at.time(x);
  const mark = data.marks.find(([when]) => Math.abs(at.x(when) - x) < (y < 14 ? 8 : 2));
  if (mark) return mark[1];
  if (y < at.lanesEnd) {
    const under = (data.lanes[Math.floor((y - 14) / at.lane)] ?? []).filter(
      ([, from, to]) => at.x(from) - 1 <= x && x <= at.x(to) + 1,
    );
    const length = (from, to) => (data.sampled ? "" : `${duration(to - from)}: `);
    return under.slice(-3).reverse().map(([, from, to, text]) => length(from, to) + data.texts[text]).join("\n");
  }
  const track = data.tracks[Math.floor((y - at.lanesEnd) / TRACK_HEIGHT)];
  const reading = ({ name, points }) => {
    const [, value] = points.reduce((a, b) => (Math.abs(b[0] - t) < Math.abs(a[0] - t) ? b : a), [Infinity, null]);
    return `${name || track.title}: ${value === null ? "not available" : `${Number(value.toPrecision(3))} ${track.unit}`}`;
  };
  return track ? track.series.slice(0, 12).map(reading).join("\n") : "";
}

function timelinePanel(tab) {
  const canvas = element("canvas", "dd-canvas");
  canvas.tabIndex = 0;
  canvas.setAttribute("aria-label", "Timeline. Plus and minus zoom, the arrow keys pan, and 0 shows all.");
  const [tip, legend, notes] = ["tip", "legend", "timeline-notes"].map((name) => element("div", `dd-${name}`));
  let bounds = tab.query().bounds ?? null;
  let at, asking;
  const update = () => {
    const data = tab.data();
    if (!data.lanes || !canvas.clientWidth) return;
    at = geometry(data, bounds, canvas.clientWidth);
    drawTimeline(canvas, data, at);
    canvas.dataset.seconds = at.end - at.start;
    redraw(notes, data.notes, () => data.notes.map((note) => element("p", "", note)));
    redraw(legend, data.phases, () =>
      Object.entries(data.phases).map(([kind, name]) => {
        const key = element("span", "", name);
        key.style.setProperty("--phase", `var(--dd-phase-${kind})`);
        return key;
      }),
    );
  };
  const view = (start, span) => {
    const { total } = tab.data();
    const left = Math.max(0, Math.min(start, total - span));
    bounds = span >= total ? null : [left, left + span];
    update();
    clearTimeout(asking);
    asking = setTimeout(() => tab.ask({ bounds }), 150);
  };
  const zoom = (factor, around = (at.start + at.end) / 2) =>
    view(around - (around - at.start) * factor, Math.max((at.end - at.start) * factor, 1e-4));
  const pan = (pixels) => view(at.time(GUTTER + pixels), at.end - at.start);
  const keys = { "+": () => zoom(0.5), "=": () => zoom(0.5), "-": () => zoom(2) };
  Object.assign(keys, { ArrowLeft: () => pan(-80), ArrowRight: () => pan(80), 0: () => view(0, Infinity) });
  canvas.addEventListener("keydown", (event) => {
    if (!keys[event.key]) return;
    event.preventDefault();
    keys[event.key]();
  });
  canvas.addEventListener("wheel", (event) => {
    // The plain wheel scrolls the notebook, until the canvas has been clicked.
    if (!event.ctrlKey && document.activeElement !== canvas) return;
    event.preventDefault();
    zoom(Math.exp(event.deltaY / 400), at.time(event.offsetX));
  });
  canvas.addEventListener("pointermove", (event) => {
    if (event.buttons) pan(-event.movementX);
    tip.textContent = event.buttons || !at ? "" : describePoint(tab.data(), at, event.offsetX, event.offsetY);
    const left = Math.min(event.offsetX + 12, canvas.clientWidth - tip.offsetWidth);
    Object.assign(tip.style, { left: `${Math.max(left, 0)}px`, top: `${event.offsetY + 16}px` });
  });
  canvas.addEventListener("pointerleave", () => (tip.textContent = ""));
  onResize(canvas, update);
  new MutationObserver(() => setTimeout(update, 300)).observe(document.body, { attributeFilter: ["data-jp-theme-name"] });
  const buttons = [button("Zoom in", keys["+"]), button("Zoom out", keys["-"]), button("Show all", keys[0])];
  const bar = element("div", "dd-bar", ...buttons, legend);
  return { node: element("div", "", bar, element("div", "dd-plot", canvas, tip), notes), update };
}
