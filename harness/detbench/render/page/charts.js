// Small SVG charts. Text is only ever set as text, never as markup.
const DATA = JSON.parse(document.getElementById("data").textContent);
const SVG_TAGS = new Set(["svg", "g", "line", "path", "rect", "circle", "text", "image", "title"]);
const $ = (selector) => document.querySelector(selector);
const points = (fraction) => (fraction === null ? "-" : (100 * fraction).toFixed(1));
const figure = (value) => value.toFixed(value >= 100 ? 0 : value >= 1 ? 1 : 2);
const colour = (index) => DATA.colours[index % DATA.colours.length];

function make(tag, attributes = {}, ...children) {
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function fillLegend(holder, entries) {
  const swatch = (fill) => make("i", { style: `background:${fill}` });
  holder.replaceChildren(...entries.map(([name, fill]) => make("span", {}, swatch(fill), name)));
}

function fillSelect(select, names) {
  select.replaceChildren(...names.map((name, value) => make("option", { value }, name)));
}

// Each line is a label, [value, colour, tip] segments, and the text at its end.
function fillBars(holder, lines) {
  const total = (segments) => segments.reduce((sum, [value]) => sum + Math.max(value, 0), 0);
  const longest = Math.max(...lines.map((line) => total(line[1]))) || 1;
  const segment = ([value, fill, tip]) => {
    const node = make("div", { style: `width:${(100 * Math.max(value, 0)) / longest}%;background:${fill}` });
    node.title = tip ?? "";
    return node;
  };
  holder.replaceChildren(...lines.flatMap(([label, segments, text]) => [
    make("div", {}, label), make("div", { class: "bar" }, ...segments.map(segment)), make("div", {}, text),
  ]));
}

function ticks([low, high], log) {
  const decade = (value) => 10 ** Math.floor(Math.log10(value));
  const found = [];
  if (log && high > 5 * low) {
    for (let base = decade(low); base <= high; base *= 10) found.push(base, 2 * base, 5 * base);
  } else {
    const step = [1, 2, 5, 10].map((n) => n * decade((high - low) / 6)).find((n) => (high - low) / n <= 6);
    for (let n = Math.ceil(low / step); n * step <= high + 1e-9; n++) found.push(n * step);
  }
  return found.filter((value) => value >= low).filter((value) => value <= high + 1e-9);
}

// Draws the axes at the holder's real width, and returns the svg with its two scales.
function axes(holder, { height, x, y, xTitle, yTitle, log = false }) {
  const width = holder.clientWidth, left = 46, right = width - 16, top = 10, bottom = height - 40;
  const warp = log ? Math.log : (value) => value;
  const across = (v) => left + ((warp(v) - warp(x[0])) / (warp(x[1]) - warp(x[0]))) * (right - left);
  const up = (v) => bottom - ((v - y[0]) / (y[1] - y[0])) * (bottom - top);
  const svg = make("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": `${yTitle} against ${xTitle}` });
  const label = (value) => String(+value.toPrecision(4));
  for (const value of ticks(x, log)) {
    svg.append(make("line", { class: "rule", x1: across(value), x2: across(value), y1: top, y2: bottom }),
      make("text", { x: across(value), y: bottom + 16, "text-anchor": "middle" }, label(value)));
  }
  for (const value of ticks(y, false)) {
    svg.append(make("line", { class: "rule", x1: left, x2: right, y1: up(value), y2: up(value) }),
      make("text", { x: left - 6, y: up(value) + 4, "text-anchor": "end" }, label(value)));
  }
  svg.append(make("text", { x: (left + right) / 2, y: height - 4, "text-anchor": "middle" }, xTitle),
    make("text", { transform: `translate(11 ${(top + bottom) / 2}) rotate(-90)`, "text-anchor": "middle" }, yTitle));
  holder.replaceChildren(svg);
  const line = (pairs, style) => svg.append(make("path", {
    d: pairs.map(([a, b], at) => `${at ? "L" : "M"}${across(a)} ${up(b)}`).join(""), fill: "none", ...style,
  }));
  return { svg, across, up, line };
}
