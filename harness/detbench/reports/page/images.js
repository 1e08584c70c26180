// Images with boxes: the examples and the NMS explorer. Text is only ever set as text.
const DATA = JSON.parse(document.getElementById("data").textContent);
const SVG_TAGS = new Set(["svg", "rect", "image"]);
const KINDS = { found: "found", false: "false alarm", missed: "missed" };
const CLASS_COLOURS = 4;
const $ = (selector) => document.querySelector(selector);

function make(tag, attributes = {}, ...children) {
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

// A box is {x, y, width, height, class, label}. One at a time is named, under the image.
function imageFigure({ size: [width, height], jpeg }, boxes, caption) {
  const svg = make("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": caption, tabindex: 0 });
  if (jpeg) svg.append(make("image", { href: `data:image/jpeg;base64,${jpeg}`, width, height }));
  const rects = boxes.map(({ label, ...box }) => svg.appendChild(make("rect", box)));
  const readout = make("p", { "aria-live": "polite" });
  let active = -1;
  const activate = (index) => {
    rects[active]?.classList.remove("active");
    rects[(active = index)]?.classList.add("active");
    readout.textContent = boxes[index]?.label ?? "";
  };
  const area = (index) => boxes[index].width * boxes[index].height;
  const point = (event) => {
    const { x, y } = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
    const covers = (box) => x >= box.x && x <= box.x + box.width && y >= box.y && y <= box.y + box.height;
    activate([...boxes.keys()].filter((at) => covers(boxes[at])).sort((a, b) => area(a) - area(b))[0] ?? -1);
  };
  svg.addEventListener("pointermove", point);
  svg.addEventListener("pointerdown", point);
  svg.addEventListener("keydown", ({ key }) => {
    if (key === "ArrowRight") activate((active + 1) % boxes.length);
    if (key === "ArrowLeft") activate((active > 0 ? active : boxes.length) - 1);
  });
  return make("figure", { class: "image" }, make("figcaption", {}, caption), svg, readout);
}

function showExamples(rows) {
  const figures = DATA.examples.flatMap((image, at) => rows.map((row) => {
    const count = (kind) => row.boxes[at].filter((box) => box[4] === kind).length;
    const boxes = row.boxes[at].map(([x, y, width, height, kind, name]) => (
      { x, y, width, height, class: kind, label: `${name}: ${KINDS[kind]}` }));
    const counts = `${count("found")} found, ${count("false")} false, ${count("missed")} missed`;
    return imageFigure(image, boxes, `${row.name} on ${image.name}: ${counts}`);
  }));
  $("#examples").replaceChildren(...figures);
}

// Class-wise greedy NMS, rounding each step as detbench.nms does. Candidates come best first.
function greedy({ xyxy, labels, single }, candidates, threshold) {
  const round = single ? Math.fround : (value) => value;
  const area = (box) => round(round(box[2] - box[0]) * round(box[3] - box[1]));
  const iou = (a, b) => {
    const side = (axis) => Math.max(0, round(Math.min(a[axis + 2], b[axis + 2]) - Math.max(a[axis], b[axis])));
    const shared = round(side(0) * side(1));
    return round(shared / round(round(area(a) + area(b)) - shared));
  };
  const kept = [];
  for (const at of candidates) {
    if (!kept.some((other) => labels[other] === labels[at] && iou(xyxy[other], xyxy[at]) > threshold)) kept.push(at);
  }
  return kept;
}

// The score slider spans just the candidates' scores, so that all of it does something.
function resetExplorer({ candidates, threshold }) {
  $("#explorer").hidden = !candidates;
  if (!candidates) return;
  Object.assign($("#score"), { min: candidates.scores.at(-1), max: candidates.scores[0], value: threshold });
  $("#iou").value = candidates.iou;
}

function showExplorer({ name, candidates }) {
  if (!candidates) return;
  const { xyxy, scores, labels, names, total, transform: [, , scaleX, scaleY, padX, padY] } = candidates;
  const [score, iou] = ["score", "iou"].map((id) => {
    $(`output[for=${id}]`).value = $(`#${id}`).valueAsNumber.toFixed(2);
    return $(`#${id}`).valueAsNumber;
  });
  const classes = [...new Set(labels)];
  const box = (index) => {
    const [left, top, right, bottom] = xyxy[index];
    return {
      x: (left - padX) / scaleX, y: (top - padY) / scaleY,
      width: Math.max(0, right - left) / scaleX, height: Math.max(0, bottom - top) / scaleY,
      class: `class-${classes.indexOf(labels[index]) % CLASS_COLOURS}`, "data-index": index,
      label: `${names[labels[index]]}, score ${scores[index].toFixed(2)}`,
    };
  };
  const before = [...scores.keys()].filter((at) => scores[at] >= score - 1e-9);
  const after = greedy(candidates, before, iou);
  const cut = before.length === scores.length && total > before.length ? ` (the best of ${total})` : "";
  $("#explorer .columns").replaceChildren(
    imageFigure(DATA.explored, before.map(box), `${name}: ${before.length} candidates${cut}`),
    imageFigure(DATA.explored, after.map(box), `After greedy NMS: ${after.length} boxes`));
}
