// Draws images with boxes on them: the example images and the NMS explorer.
// page_builder.py and page_data.py write DATA. Its strings come from the user's files, so they are
// only ever inserted as text, and never as HTML.
const DATA = JSON.parse(document.getElementById("data").textContent);
const SVG_TAGS = new Set(["svg", "rect", "image"]);
const KINDS = { found: "found", false: "false alarm", missed: "missed" };
const CLASS_COLOURS = 4; // report.css defines this many `class-N` styles.
const $ = (selector) => document.querySelector(selector);

// Create an HTML or SVG element.
function element(tag, attributes = {}, ...children) {
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

// Return a figure that shows boxes on an image. Each box is {x, y, width, height, class, label}.
// The pointer or the arrow keys select one box, whose label is then shown under the image.
function imageFigure({ size: [width, height], jpeg }, boxes, caption) {
  const svg = element("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": caption, tabindex: 0 });
  if (jpeg) svg.append(element("image", { href: `data:image/jpeg;base64,${jpeg}`, width, height }));
  const rects = boxes.map(({ label, ...box }) => svg.appendChild(element("rect", box)));
  const readout = element("p", { "aria-live": "polite" });
  let active = -1;
  const activate = (index) => {
    rects[active]?.classList.remove("active");
    active = index;
    rects[active]?.classList.add("active");
    readout.textContent = boxes[index]?.label ?? "";
  };
  const area = (index) => boxes[index].width * boxes[index].height;
  // Select the smallest box under the pointer.
  const point = (event) => {
    const { x, y } = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
    const covers = (box) => x >= box.x && x <= box.x + box.width && y >= box.y && y <= box.y + box.height;
    activate([...boxes.keys()].filter((index) => covers(boxes[index])).sort((a, b) => area(a) - area(b))[0] ?? -1);
  };
  svg.addEventListener("pointermove", point);
  svg.addEventListener("pointerdown", point);
  svg.addEventListener("keydown", ({ key }) => {
    if (key === "ArrowRight") activate((active + 1) % boxes.length);
    if (key === "ArrowLeft") activate((active > 0 ? active : boxes.length) - 1);
  });
  return element("figure", { class: "image" }, element("figcaption", {}, caption), svg, readout);
}

// Show each example image once for each of the rows, side by side.
function showExamples(rows) {
  const figures = DATA.examples.flatMap((image, index) => rows.map((row) => {
    const count = (kind) => row.boxes[index].filter((box) => box[4] === kind).length;
    const boxes = row.boxes[index].map(([x, y, width, height, kind, name]) => (
      { x, y, width, height, class: kind, label: `${name}: ${KINDS[kind]}` }));
    const counts = `${count("found")} found, ${count("false")} false, ${count("missed")} missed`;
    return imageFigure(image, boxes, `${row.name} on ${image.name}: ${counts}`);
  }));
  $("#examples").replaceChildren(...figures);
}

// Run class-wise greedy NMS, and return the indices of the kept boxes. `candidates` holds indices,
// the highest score first. Each step is rounded as in detbench.nms, so that both keep the same boxes.
function greedyNms({ xyxy, labels, isFloat32 }, candidates, threshold) {
  const round = isFloat32 ? Math.fround : (value) => value;
  const area = (box) => round(round(box[2] - box[0]) * round(box[3] - box[1]));
  const iou = (a, b) => {
    const side = (axis) => Math.max(0, round(Math.min(a[axis + 2], b[axis + 2]) - Math.max(a[axis], b[axis])));
    const intersection = round(side(0) * side(1));
    return round(intersection / round(round(area(a) + area(b)) - intersection));
  };
  const kept = [];
  for (const index of candidates) {
    if (!kept.some((other) => labels[other] === labels[index] && iou(xyxy[other], xyxy[index]) > threshold)) kept.push(index);
  }
  return kept;
}

// Set the sliders to a row's own thresholds. The score slider spans only the candidates' scores,
// so that its whole length has an effect.
function resetExplorer({ candidates, threshold }) {
  $("#explorer").hidden = !candidates;
  if (!candidates) return;
  Object.assign($("#score"), { min: candidates.scores.at(-1), max: candidates.scores[0], value: threshold });
  $("#iou").value = candidates.iou;
}

// Show a row's boxes before and after NMS, at the thresholds that the sliders give.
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
  const before = [...scores.keys()].filter((index) => scores[index] >= score - 1e-9);
  const after = greedyNms(candidates, before, iou);
  const truncated = before.length === scores.length && total > before.length ? ` (the best of ${total})` : "";
  $("#explorer .columns").replaceChildren(
    imageFigure(DATA.explored, before.map(box), `${name}: ${before.length} candidates${truncated}`),
    imageFigure(DATA.explored, after.map(box), `After greedy NMS: ${after.length} boxes`));
}
