// Images with boxes: the disagreements and the NMS explorer.
const KINDS = { hit: ["found", "#56b4e9", "none"], false: ["false alarm", "#ff8c1a", "none"], missed: ["missed (dashed)", "#f0e442", "5 4"] };
const MOST_LABELS = 12; // more would hide the image; each box still names itself on hover

// A box is {x, y, width, height, stroke, dash, label, index}.
function imageFigure(key, boxes, caption) {
  const { size: [width, height], jpeg } = DATA.images[key];
  const svg = make("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": caption });
  if (jpeg) svg.append(make("image", { href: `data:image/jpeg;base64,${jpeg}`, width, height }));
  const letter = Math.max(width, height) / 38;
  for (const { stroke, dash = "none", label, index = "", ...place } of boxes) {
    svg.append(make("rect", { ...place, stroke, "stroke-dasharray": dash, "data-index": index }, make("title", {}, label)));
  }
  for (const { x, y, stroke, label } of boxes.length <= MOST_LABELS ? boxes : []) {
    const style = { fill: stroke, "font-size": letter, "stroke-width": letter / 5 };
    svg.append(make("text", { x: Math.max(x, 0) + letter / 5, y: Math.max(y, 0) + letter, ...style }, label));
  }
  return make("figure", {}, make("figcaption", {}, caption), svg);
}

function showDisagreements() {
  $("#disagreements").hidden = false;
  fillLegend($("#disagreements .legend"), Object.values(KINDS));
  for (const { image, sides } of DATA.disagreements) {
    sides.forEach((boxes, side) => {
      const count = (kind) => boxes.filter((box) => box[4] === kind).length;
      const drawn = boxes.map(([x, y, width, height, kind, label]) => (
        { x, y, width, height, label, stroke: KINDS[kind][1], dash: KINDS[kind][2] }));
      const counts = `${count("hit")} found, ${count("false")} false, ${count("missed")} missed`;
      $("#disagreements .columns").append(imageFigure(image, drawn, `${DATA.rivals[side]} on ${DATA.images[image].name}: ${counts}`));
    });
  }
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

function showExplorer() {
  const shown = DATA.explorers[$("#explored").value];
  const [score, iou] = ["score", "iou"].map((id) => {
    $(`output[for=${id}]`).value = $(`#${id}`).valueAsNumber.toFixed(2);
    return $(`#${id}`).valueAsNumber;
  });
  const [, , scaleX, scaleY, padX, padY] = shown.transform;
  const box = (index) => {
    const [left, top, right, bottom] = shown.xyxy[index], label = shown.labels[index];
    return {
      index, x: (left - padX) / scaleX, y: (top - padY) / scaleY,
      width: Math.max(0, right - left) / scaleX, height: Math.max(0, bottom - top) / scaleY,
      stroke: ["#56b4e9", "#ff8c1a", "#f0e442", "#ff9ad5", "#2ee6b0"][Object.keys(shown.names).indexOf(String(label)) % 5],
      label: `${shown.names[label]} ${shown.scores[index].toFixed(2)}`,
    };
  };
  const floor = shown.single ? Math.fround(score) : score;
  const before = [...shown.scores.keys()].filter((at) => shown.scores[at] >= floor);
  const after = greedy(shown, before, iou);
  const cut = before.length === shown.scores.length && shown.total > before.length ? ` (the best of ${shown.total})` : "";
  $("#explorer .columns").replaceChildren(
    imageFigure(shown.image, before.map(box), `Before: ${before.length} candidates${cut}`),
    imageFigure(shown.image, after.map(box), `After greedy NMS: ${after.length} boxes`));
}

if (DATA.disagreements.length) showDisagreements();
if (DATA.explorers.length) {
  $("#explorer").hidden = false;
  fillSelect($("#explored"), DATA.explorers.map((each) => each.name));
  $("#iou").value = DATA.explorers[0].iou;
  $("#explorer").addEventListener("input", showExplorer);
  showExplorer();
}
