// Draws the timeline's lanes and tracks on one canvas, and says what is under a point.

import { rankVariable } from "./dom.js";

export const GUTTER = 68;
const MARK_HEIGHT = 12;
const TRACK_HEIGHT = 62;
const AXIS_HEIGHT = 24;
const CLOCK_STEPS = [15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200, 86400];

function duration(seconds) {
  return seconds >= 1 ? `${seconds.toFixed(2)} s` : `${Number((seconds * 1000).toPrecision(3))} ms`;
}

function tickStep(span, width) {
  const rough = (span * 80) / width;
  const power = 10 ** Math.floor(Math.log10(rough));
  const round = power * [1, 2, 5, 10].find((factor) => power * factor >= rough);
  return rough > 10 ? (CLOCK_STEPS.find((step) => step >= rough) ?? round) : round;
}

function tickLabel(t, step, total) {
  const digits = Math.max(0, -Math.floor(Math.log10(step) + 1e-9));
  if (total < 120) return `${t.toFixed(digits)} s`;
  const seconds = (t % 60).toFixed(digits).padStart(digits ? digits + 3 : 2, "0");
  const [hours, minutes] = [Math.floor(t / 3600), Math.floor(t / 60) % 60];
  return hours ? `${hours}:${`${minutes}`.padStart(2, "0")}:${seconds}` : `${minutes}:${seconds}`;
}

function amount(value, unit) {
  return value === null ? "not available" : `${value >= 100 ? Math.round(value) : Number(value.toPrecision(3))} ${unit}`;
}

export function geometry(data, bounds, width) {
  const [start, end] = bounds ?? [0, data.total];
  const ranks = data.lanes.length;
  const depths = data.lanes.flat().map(([kind, , , , depth]) => (kind === "span" ? depth + 1 : 0));
  const spanRows = Math.min(depths.reduce((a, b) => Math.max(a, b), 0), ranks <= 8 ? 3 : 1);
  const spanRow = ranks <= 8 ? 13 : ranks <= 16 ? 4 : 2;
  const bar = Math.max(6, Math.min(22, Math.floor(288 / ranks)));
  const lane = bar + spanRows * spanRow + (ranks <= 16 ? 5 : 1);
  const lanesEnd = MARK_HEIGHT + lane * ranks;
  const scale = (width - GUTTER - 8) / (end - start);
  return {
    ...{ start, end, width, bar, lane, lanesEnd, spanRow, spanRows },
    height: lanesEnd + TRACK_HEIGHT * data.tracks.length + AXIS_HEIGHT,
    barTop: (rank) => MARK_HEIGHT + rank * lane + spanRows * spanRow,
    x: (t) => GUTTER + (t - start) * scale,
    time: (x) => start + (x - GUTTER) / scale,
  };
}

// The last slot is not over yet, so its shares are of the part that is.
function slotAt(data, rank, index) {
  const from = (Math.floor(data.start / data.slot) + index) * data.slot;
  const to = Math.min(from + data.slot, data.total);
  const shares = (data.shares[rank]?.[index] ?? []).map((each) => Math.min((each * data.slot) / (to - from) / 1000, 1));
  return { from, to, shares };
}

function drawRankNames(pen, data, at, colour) {
  const every = at.lane >= 13 ? 1 : 4;
  const blamed = every === 1 ? data.blamed : data.blamed.slice(0, 4);
  const font = pen.font;
  data.lanes.forEach((_, rank) => {
    pen.fillStyle = colour(rankVariable(rank));
    pen.fillRect(0, at.barTop(rank), 4, at.bar);
    const isBlamed = blamed.includes(rank);
    if (!isBlamed && (rank % every || blamed.some((other) => Math.abs(other - rank) * at.lane < 13))) return;
    pen.fillStyle = colour(isBlamed ? "color" : "--dd-faint");
    pen.font = isBlamed ? `bold ${font}` : font;
    pen.fillText(`rank ${rank}`, 9, at.barTop(rank) + at.bar / 2 + 4);
  });
  pen.font = font;
}

function drawLane(pen, data, rank, at, colour) {
  const top = at.barTop(rank);
  data.shares[rank]?.forEach((_, index) => {
    const { from, to, shares } = slotAt(data, rank, index);
    const [left, right] = [Math.round(at.x(from)), Math.round(at.x(to))];
    let before = 0;
    shares.forEach((share, column) => {
      pen.fillStyle = colour(`--dd-phase-${data.summed[column]}`);
      if (data.stacked) pen.fillRect(left, top + (1 - before - share) * at.bar, right - left, share * at.bar);
      else pen.fillRect(left + before * (right - left), top, share * (right - left), at.bar);
      before += share;
    });
  });
  for (const [kind, from, to, text, depth] of data.lanes[rank]) {
    const [left, right] = [Math.max(at.x(from), GUTTER), Math.min(at.x(to), at.width)];
    if (right < left || (kind === "span" && depth >= at.spanRows)) continue;
    const [y, height] = kind === "span" ? [top - (at.spanRows - depth) * at.spanRow, at.spanRow - 1] : [top, at.bar];
    pen.fillStyle = colour(`--dd-phase-${kind}`);
    pen.fillRect(left, y, Math.max(right - left, 0.5), height);
    if (height < 12 || right - left < 14) continue;
    const label = data.texts[text].labels.find((each) => pen.measureText(each).width < right - left - 1);
    pen.fillStyle = kind === "forward" ? "#fff" : kind === "wait" ? colour("color") : "#111";
    if (label) pen.fillText(label, left + Math.min(4, (right - left - pen.measureText(label).width) / 2), y + height / 2 + 4);
  }
}

function trackTop(track) {
  return Math.max(track.peak ?? 0, track.unit === "%" ? 100 : 0) || 1;
}

function drawTrackFrame(pen, track, bottom, at, colour) {
  pen.fillStyle = colour("--dd-border");
  pen.fillRect(GUTTER, bottom, at.width - GUTTER - 8, 1);
  pen.fillStyle = colour("color");
  pen.fillText(track.title + (track.peak === null ? ": not available" : ""), GUTTER + 4, bottom - TRACK_HEIGHT + 19);
  if (track.peak === null) return;
  Object.assign(pen, { fillStyle: colour("--dd-faint"), textAlign: "right" });
  pen.fillText(amount(trackTop(track), track.unit), GUTTER - 6, bottom - TRACK_HEIGHT + 30);
  pen.fillText("0", GUTTER - 6, bottom + 3);
  pen.textAlign = "left";
}

function drawTrackLines(pen, track, bottom, at, colour) {
  const scale = (TRACK_HEIGHT - 26) / trackTop(track);
  for (const { rank, points } of track.series) {
    pen.strokeStyle = pen.fillStyle = colour(rank === null ? "color" : rankVariable(rank));
    const known = (index) => (points[index]?.[1] ?? null) !== null; // null is a gap, not a zero
    pen.beginPath();
    points.forEach(([t, value], index) => {
      if (!known(index)) return;
      const [x, y] = [at.x(t), bottom - value * scale];
      pen[known(index - 1) ? "lineTo" : "moveTo"](x, y);
      if (!known(index - 1) && !known(index + 1)) pen.fillRect(x - 1.5, y - 1.5, 3, 3);
    });
    pen.stroke();
  }
}

function drawAxis(pen, data, at, colour) {
  const step = tickStep(at.end - at.start, at.width - GUTTER);
  for (let tick = Math.ceil(at.start / step); tick * step <= at.end; tick++) {
    const [x, label] = [at.x(tick * step), tickLabel(tick * step, step, data.total)];
    const { width } = pen.measureText(label);
    pen.fillStyle = "rgba(128, 128, 128, 0.15)";
    pen.fillRect(Math.round(x), MARK_HEIGHT, 1, at.height - AXIS_HEIGHT - MARK_HEIGHT + 4);
    pen.fillStyle = colour("--dd-faint");
    pen.fillText(label, Math.min(x - width / 2, at.width - width), at.height - 6);
  }
}

export function drawTimeline(canvas, data, at) {
  const style = getComputedStyle(canvas);
  const colours = {};
  const colour = (name) => (colours[name] ??= style.getPropertyValue(name));
  Object.assign(canvas, { width: at.width * devicePixelRatio, height: at.height * devicePixelRatio });
  canvas.style.height = `${at.height}px`;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  Object.assign(pen, { font: `11px ${style.fontFamily}`, lineWidth: 1.5, lineJoin: "round" });
  const bottom = (index) => at.lanesEnd + (index + 1) * TRACK_HEIGHT;
  drawAxis(pen, data, at, colour);
  drawRankNames(pen, data, at, colour);
  data.tracks.forEach((track, index) => drawTrackFrame(pen, track, bottom(index), at, colour));
  pen.save();
  pen.clip(new Path2D(`M${GUTTER} 0 H${at.width - 8} V${at.height} H${GUTTER}z`));
  data.lanes.forEach((_, rank) => drawLane(pen, data, rank, at, colour));
  data.tracks.forEach((track, index) => drawTrackLines(pen, track, bottom(index), at, colour));
  pen.restore();
  pen.fillStyle = colour("--dd-ansi-red");
  for (const [t] of data.marks.filter(([t]) => t >= at.start && t <= at.end)) {
    pen.fillRect(at.x(t) - 1, 2, 1.5, at.height - AXIS_HEIGHT);
    pen.fill(new Path2D(`M${at.x(t) - 6} 0 h12 l-6 10z`));
  }
}

function describeLane(data, at, rank, x) {
  const under = data.lanes[rank].filter(([, from, to]) => at.x(from) - 1 <= x && x <= at.x(to) + 1);
  const lines = under.slice(-4).map(([, from, to, text]) => `${duration(to - from)}: ${data.texts[text].tip}`);
  const { shares } = slotAt(data, rank, Math.floor(at.time(x) / data.slot) - Math.floor(data.start / data.slot));
  const parts = shares.map((share, column) => share > 0 && `${Math.round(100 * share)}% ${data.phases[data.summed[column]]}`);
  return [`rank ${rank}`, ...parts.filter(Boolean), ...lines].join("\n");
}

export function describePoint(data, at, x, y) {
  const t = at.time(x);
  const mark = data.marks.find(([when]) => Math.abs(at.x(when) - x) < (y < MARK_HEIGHT ? 8 : 2));
  if (mark) return mark[1];
  if (x < GUTTER || y < MARK_HEIGHT) return "";
  if (y < at.lanesEnd) return describeLane(data, at, Math.floor((y - MARK_HEIGHT) / at.lane), x);
  const track = data.tracks[Math.floor((y - at.lanesEnd) / TRACK_HEIGHT)];
  const nearest = (points) => points.reduce((a, b) => (Math.abs(b[0] - t) < Math.abs(a[0] - t) ? b : a), [Infinity, null]);
  const readings = (track?.series ?? []).map(({ name, points }) => [name, nearest(points)[1]]);
  const rest = readings.length > 8 ? [`and ${readings.length - 8} lower`] : [];
  if (rest.length) readings.sort((a, b) => b[1] - a[1]);
  return [...readings.slice(0, 8).map(([name, value]) => `${name}: ${amount(value, track.unit)}`), ...rest].join("\n");
}
