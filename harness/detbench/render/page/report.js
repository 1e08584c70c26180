// The tables and charts of the page.
const STAGES = ["preprocess", "network", "decode", "nms", "finish"];
const detectors = [...new Set(DATA.rows.map((row) => row.detector))];
const colourOf = (row) => colour(detectors.indexOf(row.detector));
const detailed = DATA.rows.filter((row) => row.details).sort((a, b) => b.AP - a.AP);

function sortBy(header) {
  const body = header.closest("table").tBodies[0], isText = header.classList.contains("text");
  const was = header.getAttribute("aria-sort");
  const sign = was === "ascending" || (!was && !isText) ? -1 : 1;
  for (const other of header.parentNode.children) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const order = (a, b) => {
    if (isText) return sign * a.localeCompare(b, undefined, { numeric: true });
    return isNaN(a) - isNaN(b) || sign * (a - b); // what was not measured goes last
  };
  const text = (row) => row.cells[header.cellIndex].textContent;
  body.append(...[...body.rows].sort((a, b) => order(text(a), text(b))));
}

function showFrontier() {
  const rows = DATA.rows.filter((row) => row.status === "ok" && row.AP !== null && row.p50_ms !== null);
  if (!rows.length) return;
  $("#frontier").hidden = false;
  const times = rows.map((row) => [row.p50_low_ms ?? row.p50_ms, row.p50_high_ms ?? row.p50_ms]);
  const aps = rows.map((row) => [100 * (row.AP_low ?? row.AP), 100 * (row.AP_high ?? row.AP)]);
  const { svg, across, up, line } = axes($("#frontier .chart"), {
    height: 380, log: true, xTitle: "p50 latency per image, ms", yTitle: "AP",
    x: [Math.min(...times.flat()) / 1.2, Math.max(...times.flat()) * 1.25],
    y: [Math.max(0, Math.min(...aps.flat()) - 2), Math.min(100, Math.max(...aps.flat()) + 2)],
  });
  for (const hardware of new Set(rows.map((row) => row.hardware))) {
    const best = rows.filter((row) => row.frontier && row.hardware === hardware).sort((a, b) => a.p50_ms - b.p50_ms);
    const steps = best.flatMap((row, at) => [[row.p50_ms, 100 * best[Math.max(at - 1, 0)].AP], [row.p50_ms, 100 * row.AP]]);
    line(steps, { stroke: "var(--quiet)", "stroke-dasharray": "5 4" });
  }
  rows.forEach((row, at) => {
    const faint = { stroke: colourOf(row), opacity: 0.5, "stroke-width": 1.5 };
    line(aps[at].map((ap) => [row.p50_ms, ap]), faint);
    line(times[at].map((ms) => [ms, 100 * row.AP]), faint);
  });
  const marks = [];
  for (const row of rows.toSorted((a, b) => b.frontier - a.frontier)) {
    const x = across(row.p50_ms), y = up(100 * row.AP);
    const tip = make("title", {}, `Row ${row.row}, ${row.name}: AP ${points(row.AP)}, ${figure(row.p50_ms)} ms`);
    svg.append(make("circle", { cx: x, cy: y, r: row.frontier ? 7 : 5, fill: colourOf(row), stroke: "var(--paper)" }, tip));
    // Two numbers that touch would read as one.
    if (marks.every(([a, b]) => Math.abs(a - x) > 20 || Math.abs(b - y) > 12)) marks.push([x, y, row.row]);
  }
  svg.append(...marks.map(([x, y, number]) => make("text", { class: "mark", x: x + 4, y: y - 8 }, number)));
  fillLegend($("#frontier .legend"), [...new Map(rows.map((row) => [row.detector, colourOf(row)]))]);
}

function showStages() {
  const rows = DATA.rows.filter((row) => row.network_ms !== null);
  if (!rows.length) return;
  $("#stages").hidden = false;
  const fill = (stage) => colour([1, 0, 2, 4, 3][STAGES.indexOf(stage)]);
  fillLegend($("#stages .legend"), STAGES.map((stage) => [stage, fill(stage)]));
  fillBars($("#stages .bars"), rows.map((row) => {
    const parts = STAGES.map((stage) => [row[`${stage}_ms`] ?? 0, fill(stage), `${stage}: ${figure(row[`${stage}_ms`] ?? 0)} ms`]);
    const total = parts.reduce((sum, [value]) => sum + value, 0);
    return [row.name + (row.status === "untrained" ? " (untrained)" : ""), parts, `${figure(total)} ms`];
  }));
}

function showCurves(chosen) {
  const label = $("#class").value;
  const { line } = axes($("#curves .chart"), { height: 300, x: [0, 1], y: [0, 1], xTitle: "recall", yTitle: "precision" });
  // The chosen row, over the best row of each other detector.
  const others = detectors.map((name) => detailed.find((row) => row.detector === name));
  const rows = [...others.filter((row) => row && row.detector !== chosen.detector), chosen];
  for (const row of rows) {
    const style = { class: "curve", stroke: colourOf(row), "stroke-width": row === chosen ? 3 : 1.3 };
    line(row.details.curves[label].map((value, at) => [at / 100, value / 1000]), style);
  }
  fillLegend($("#curves .legend"), rows.reverse().map((row) => [`${row.detector} ${points(row.details.class_ap50[label])}`, colourOf(row)]));
}

function showConfusion({ confusion, threshold, operating }) {
  const names = [...DATA.classes.slice(0, confusion.length - 2), "other", "nothing"];
  const shown = [...names.keys()].filter((at) => DATA.other_classes || at !== names.length - 2 || confusion.some((row) => row[at]));
  const line = (truth) => {
    const total = confusion[truth].reduce((a, b) => a + b) || 1;
    const cell = (at) => make("td", { style: `background:rgb(86 160 233 / ${(0.65 * confusion[truth][at]) / total})` }, confusion[truth][at] || "");
    return make("tr", {}, make("th", {}, names[truth]), ...shown.map(cell));
  };
  const head = make("tr", {}, make("td"), ...shown.map((at) => make("th", {}, names[at])));
  $("#confusion .scroll").replaceChildren(make("table", {}, make("thead", {}, head), make("tbody", {}, ...shown.map(line))));
  const where = threshold === null ? "" : ` At the best-F1 score of ${threshold.toFixed(2)}: precision ${points(operating[0])}, recall ${points(operating[1])}.`;
  $("#confusion p").textContent = `Down: what was there. Across: what was predicted.${where}`;
}

function showCalibration({ bins, ece }, stroke) {
  const { svg, across, up, line } = axes($("#calibration .chart"), { height: 300, x: [0, 1], y: [0, 1], xTitle: "score", yTitle: "share that are right" });
  line([[0, 0], [1, 1]], { stroke: "var(--quiet)", "stroke-dasharray": "5 4" });
  line(bins.map((bin) => [bin.score, bin.precision]), { stroke, "stroke-width": 2 });
  for (const bin of bins) {
    svg.append(make("circle", { cx: across(bin.score), cy: up(bin.precision), r: 4, fill: stroke }, make("title", {}, `${bin.count} boxes`)));
  }
  $("#calibration p").textContent = ece === null
    ? "Its scores do not run from 0.1 to 1, so they are not read as probabilities."
    : `Below the diagonal, scores promise too much. ECE ${ece.toFixed(2)}, from score 0.1 up.`;
}

function showDetail() {
  if (!detailed.length) return;
  $("#detail").hidden = false;
  const row = detailed[$("#row").value], { readings, errors, error_counts: counts } = row.details;
  $("#readings").replaceChildren(...readings.map((text) => make("li", {}, text)));
  fillBars($("#errors .bars"), Object.entries(errors).map(([kind, gain]) => (
    [kind, [[gain, colourOf(row)]], `${points(gain)} (${counts[kind].toLocaleString("en")})`])));
  showConfusion(row.details);
  showCurves(row);
  showCalibration(row.details, colourOf(row));
}

function draw() {
  showFrontier();
  showDetail();
}

for (const header of document.querySelectorAll(".sortable th")) header.addEventListener("click", () => sortBy(header));
fillSelect($("#row"), detailed.map((row) => row.name));
fillSelect($("#class"), ["all classes", ...DATA.classes]);
$("#detail").addEventListener("input", showDetail);
addEventListener("resize", draw);
showStages();
draw();
