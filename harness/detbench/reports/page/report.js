// Selects a row of the results, draws the charts and sorts the tables. images.js is loaded first.
// The URL's fragment holds the selected row and class, so that Back and shared links restore them.
const $$ = (selector) => [...document.querySelectorAll(selector)];
const views = new Map();
let selected = 0;

// Select a row and a class, both by index. The "hashchange" event then redraws the page.
function navigateTo(row, label = $("#class")?.value ?? 0) {
  location.hash = new URLSearchParams({ row: DATA.rows[row].key, class: label });
}

// Draw a Vega-Lite chart in `holder`, once any earlier drawing there has finished.
async function drawChart(holder, spec) {
  const options = { actions: false, ast: true, renderer: "svg", tooltip: false };
  const previous = views.get(holder);
  const drawing = Promise.resolve(previous).then((old) => {
    old?.finalize();
    holder.style.minHeight = `${holder.firstChild?.clientHeight ?? 0}px`; // This keeps the page from jumping.
    return vegaEmbed(holder, { ...spec, background: null, width: holder.clientWidth }, options);
  });
  views.set(holder, drawing);
}

// Draw the frontier, and the curves of the selected row and of the row that it is compared with.
function drawCharts() {
  const row = DATA.rows[selected];
  const rows = [row, DATA.rows[row.other]].filter(Boolean);
  if (DATA.frontier) drawChart($("#frontier .chart"), { ...DATA.frontier, params: [{ name: "selected", value: selected }] });
  if (!row.curves) return;
  const lines = (pairsOf) => ({ values: rows.flatMap((each) => pairsOf(each).map(([x, y]) => ({ x, y, name: each.name }))) });
  // A curve holds the precision in thousandths, at each hundredth of recall.
  const curve = ({ curves }) => curves[$("#class").value].map((value, at) => [at / 100, value / 1000]);
  drawChart($("#curves .chart"), { ...DATA.curves, data: lines(curve) });
  drawChart($("#calibration .chart"), { ...DATA.calibration, data: lines(({ bins }) => bins.map((bin) => [bin.score, bin.precision])) });
}

// Update the whole page for the row and class that the URL names.
function showSelected() {
  const state = new URLSearchParams(location.hash.slice(1));
  selected = Math.max(0, DATA.rows.findIndex((row) => row.key === state.get("row")));
  const row = DATA.rows[selected];
  $("#row").value = selected;
  for (const part of $$("[data-row]")) part.hidden = +part.dataset.row !== selected;
  for (const line of $$("#results tbody tr")) line.setAttribute("aria-current", +line.dataset.id === selected);
  if (!$("#drawn")) return;
  $("#drawn").hidden = !row.curves;
  $("#class").value = state.get("class");
  $("#class").selectedIndex = Math.max(0, $("#class").selectedIndex);
  if (row.curves) {
    showExamples([row, DATA.rows[row.other]].filter(Boolean));
    resetExplorer(row);
    showExplorer(row);
  }
  drawCharts();
}

// Sort a table by a column. The first click sorts text upwards and numbers downwards.
function sortBy(header) {
  const body = header.closest("table").tBodies[0];
  const isText = header.classList.contains("text");
  const previousOrder = header.getAttribute("aria-sort");
  const sign = previousOrder === "ascending" || (!previousOrder && !isText) ? -1 : 1;
  for (const other of header.parentNode.children) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const number = (text) => parseFloat(text.match(/[-+]?[\d.]+/)); // The first number in a cell.
  const order = (a, b) => {
    if (isText) return sign * a.localeCompare(b, undefined, { numeric: true });
    return isNaN(number(a)) - isNaN(number(b)) || sign * (number(a) - number(b)); // Missing values go last.
  };
  const text = (row) => row.cells[header.cellIndex].textContent;
  body.append(...[...body.rows].sort((a, b) => order(text(a), text(b))));
}

// Return the data of the nearest dot within 30 pixels, because a finger is wider than a dot.
function nearestDot({ clientX, clientY }) {
  const distance = (dot) => {
    const { x, y, width, height } = dot.getBoundingClientRect();
    return Math.hypot(x + width / 2 - clientX, y + height / 2 - clientY);
  };
  const [dot] = $$("#frontier .dots_marks path").sort((a, b) => distance(a) - distance(b));
  return dot && distance(dot) < 30 ? dot.__data__.datum : null;
}

// Copy the command beside a button to the clipboard.
async function copy(button) {
  const text = button.previousElementSibling;
  getSelection().selectAllChildren(text); // This is the fallback if the clipboard is blocked.
  const isCopied = await navigator.clipboard?.writeText(text.textContent).then(() => true, () => false);
  button.textContent = isCopied ? "Copied" : "Selected";
  setTimeout(() => (button.textContent = "Copy"), 2000);
}

function on(selector, event, handler) {
  for (const node of $$(selector)) node.addEventListener(event, (domEvent) => handler(node, domEvent));
}

on(".sortable th", "click", sortBy);
on(".command button", "click", copy);
on("#row", "change", (menu) => navigateTo(menu.value));
on("#class", "change", () => navigateTo(selected));
on("#results tbody tr", "click", (line) => navigateTo(line.dataset.id));
on("#frontier", "click", (_, event) => navigateTo(nearestDot(event)?.id ?? selected));
on("#frontier", "pointermove", (figure, event) => (figure.title = nearestDot(event)?.name ?? ""));
on("#explorer", "input", () => showExplorer(DATA.rows[selected]));
// Redraw only if the width changes, because a phone's height changes as it scrolls.
let width = innerWidth;
addEventListener("resize", () => {
  if (width !== innerWidth && $("#drawn")) drawCharts();
  width = innerWidth;
});
addEventListener("hashchange", showSelected);
addEventListener("pageshow", showSelected);
