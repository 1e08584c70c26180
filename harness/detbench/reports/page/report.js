// One row is selected throughout. The address holds it, so Back and a shared link show the same.
const $$ = (selector) => [...document.querySelectorAll(selector)];
const views = new Map();
let selected = 0;

function go(row, label = $("#class")?.value ?? 0) {
  location.hash = new URLSearchParams({ row: DATA.rows[row].key, class: label });
}

async function drawChart(holder, spec) {
  const options = { actions: false, ast: true, renderer: "svg", tooltip: false };
  const previous = views.get(holder);
  const drawing = Promise.resolve(previous).then((old) => {
    old?.finalize();
    holder.style.minHeight = `${holder.firstChild?.clientHeight ?? 0}px`; // or the page would jump
    return vegaEmbed(holder, { ...spec, background: null, width: holder.clientWidth }, options);
  });
  views.set(holder, drawing);
}

function drawCharts() {
  const row = DATA.rows[selected], rows = [row, DATA.rows[row.other]].filter(Boolean);
  if (DATA.frontier) drawChart($("#frontier .chart"), { ...DATA.frontier, params: [{ name: "selected", value: selected }] });
  if (!row.curves) return;
  const lines = (pairsOf) => ({ values: rows.flatMap((of) => pairsOf(of).map(([x, y]) => ({ x, y, name: of.name }))) });
  const curve = ({ curves }) => curves[$("#class").value].map((value, at) => [at / 100, value / 1000]);
  drawChart($("#curves .chart"), { ...DATA.curves, data: lines(curve) });
  drawChart($("#calibration .chart"), { ...DATA.calibration, data: lines(({ bins }) => bins.map((bin) => [bin.score, bin.precision])) });
}

function show() {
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

function sortBy(header) {
  const body = header.closest("table").tBodies[0], isText = header.classList.contains("text");
  const was = header.getAttribute("aria-sort");
  const sign = was === "ascending" || (!was && !isText) ? -1 : 1;
  for (const other of header.parentNode.children) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const number = (text) => parseFloat(text.replace("weak", ""));
  const order = (a, b) => {
    if (isText) return sign * a.localeCompare(b, undefined, { numeric: true });
    return isNaN(number(a)) - isNaN(number(b)) || sign * (number(a) - number(b)); // the unmeasured go last
  };
  const text = (row) => row.cells[header.cellIndex].textContent;
  body.append(...[...body.rows].sort((a, b) => order(text(a), text(b))));
}

// A finger is wider than a dot.
function nearestDot({ clientX, clientY }) {
  const distance = (dot) => {
    const { x, y, width, height } = dot.getBoundingClientRect();
    return Math.hypot(x + width / 2 - clientX, y + height / 2 - clientY);
  };
  const [dot] = $$("#frontier .dots_marks path").sort((a, b) => distance(a) - distance(b));
  return dot && distance(dot) < 30 ? dot.__data__.datum : null;
}

async function copy(button) {
  const text = button.previousElementSibling;
  getSelection().selectAllChildren(text); // for a browser that keeps its clipboard from a page
  const isCopied = await navigator.clipboard?.writeText(text.textContent).then(() => true, () => false);
  button.textContent = isCopied ? "Copied" : "Selected";
  setTimeout(() => (button.textContent = "Copy"), 2000);
}

function on(selector, event, act) {
  for (const node of $$(selector)) node.addEventListener(event, (happened) => act(node, happened));
}

on(".sortable th", "click", sortBy);
on(".command button", "click", copy);
on("#row", "change", (menu) => go(menu.value));
on("#class", "change", () => go(selected));
on("#results tbody tr", "click", (line) => go(line.dataset.id));
on("#frontier", "click", (_, event) => go(nearestDot(event)?.id ?? selected));
on("#frontier", "pointermove", (figure, event) => (figure.title = nearestDot(event)?.name ?? ""));
on("#explorer", "input", () => showExplorer(DATA.rows[selected]));
let width = innerWidth; // a phone's height changes as it scrolls
addEventListener("resize", () => width !== (width = innerWidth) && $("#drawn") && drawCharts());
addEventListener("hashchange", show);
addEventListener("pageshow", show);
