// Tooltips. Vega's own answer only on a line's very stroke, and then with its first point.

const REACH = 6; // how many pixels from a line the pointer may be
const outlines = new WeakMap();

// A line or a rule as points in its own coordinates. A curve is sampled.
function outlineOf(shape) {
  const path = shape.getAttribute("d");
  if (path === null) return [[0, 0], [shape.x2.baseVal.value, shape.y2.baseVal.value]];
  if (outlines.get(shape)?.path != path) {
    let points = [...path.matchAll(/[ML]([^,]+),([^A-Z]+)/g)].map((match) => [Number(match[1]), Number(match[2])]);
    if (path.includes("C")) {
      const step = shape.getTotalLength() / 24;
      points = Array.from({ length: 25 }, (_, i) => shape.getPointAtLength(i * step)).map(({ x, y }) => [x, y]);
    }
    outlines.set(shape, { path, points });
  }
  return outlines.get(shape).points;
}

function distanceToOutline({ x, y }, points) {
  return points.reduce((least, [x1, y1], i) => {
    const [x0, y0] = points[i - 1] ?? points[i];
    const along = ((x - x0) * (x1 - x0) + (y - y0) * (y1 - y0)) / ((x1 - x0) ** 2 + (y1 - y0) ** 2 || 1);
    const share = Math.min(Math.max(along, 0), 1);
    return Math.min(least, Math.hypot(x - x0 - share * (x1 - x0), y - y0 - share * (y1 - y0)));
  }, Infinity);
}

const isLine = (shape) => ["line", "rule"].includes(shape.__data__.mark.marktype);
const itemsOf = (shape) => (shape.__data__.mark.marktype == "line" ? shape.__data__.mark.items : [shape.__data__]);

// The mark under the pointer, or else the nearest line. `item` is Vega's, and for a line that of its nearest point.
function markAt(chart, { clientX, clientY }) {
  const answers = (shape) => chart.contains(shape) && shape.parentNode.matches(".role-mark") && shape.__data__?.tooltip;
  const solid = document.elementsFromPoint(clientX, clientY).find((shape) => answers(shape) && !isLine(shape));
  if (solid) return { shape: solid, item: solid.__data__ };
  let nearest, least = REACH;
  for (const shape of all(".mark-line > path, .mark-rule > line", chart).filter(answers)) {
    const { left, right, top, bottom } = shape.getBoundingClientRect();
    if (Math.max(left - clientX, clientX - right, top - clientY, clientY - bottom) > REACH) continue;
    const point = new DOMPoint(clientX, clientY).matrixTransform(shape.getScreenCTM().inverse());
    const distance = distanceToOutline(point, outlineOf(shape));
    if (distance > least) continue;
    const away = (item) => Math.hypot(item.x - point.x, item.y - point.y);
    const item = itemsOf(shape).filter((each) => each.defined !== false).sort((a, b) => away(a) - away(b))[0];
    if (item) [nearest, least] = [{ shape, item }, distance];
  }
  return nearest;
}

const isMissing = (text) => [undefined, null, "", "null", "undefined", "NaN", "+NaN"].includes(text);

function tooltipTable(tooltip, controls) {
  const rows = Object.entries(tooltip).filter(([, text]) => !isMissing(text));
  const row = ([title, text]) => {
    if (title.trim() == "image" && text.startsWith("data:image/")) return element("tr", {}, element("td", { colSpan: 2 }, element("img", { src: text })));
    const shown = String(text).replace(/^[−+](0(\.0+)?%?)$/, "$1"); // zero has no sign
    return element("tr", {}, element("th", {}, titled(title, controls)), element("td", {}, shown));
  };
  return element("table", {}, rows.map(row));
}

function showTooltip({ clientX, clientY }, content) {
  const box = document.getElementById("tooltip"), { clientWidth, clientHeight } = document.documentElement;
  box.replaceChildren(content);
  box.hidden = false;
  const place = (at, size, room) => `${Math.max(at + 14 + size < room ? at + 14 : at - 14 - size, 0)}px`;
  box.style.left = "0"; // so that the window's edge does not wrap it while it is measured
  const left = place(clientX, box.offsetWidth, clientWidth), top = place(clientY, box.offsetHeight, clientHeight);
  Object.assign(box.style, { left, top });
}

function hideTooltip() {
  for (const each of all("#tooltip, #marker")) each.hidden = true;
  for (const shape of all("[data-hovered]")) delete shape.dataset.hovered;
}

// A dot on the point of a curve whose values the tooltip gives. A circuit's edge has the same values all along.
function markPoint({ shape, item }) {
  const values = new Set(itemsOf(shape).map(({ tooltip }) => JSON.stringify(tooltip)));
  if (values.size == 1) return;
  const { x, y } = new DOMPoint(item.x, item.y).matrixTransform(shape.getScreenCTM());
  const marker = Object.assign(document.getElementById("marker"), { hidden: false });
  Object.assign(marker.style, { left: `${x}px`, top: `${y}px`, borderColor: item.stroke });
}

// Marks each term where a section first uses it. One that is part of a subtask's name is left alone.
function defineTerms(meanings, names) {
  const terms = Object.entries(meanings).map(([words, meaning]) => [new RegExp(`(?<![\\w'.-])(?:${words})(?![\\w-])`), meaning]);
  const ours = terms.filter(([words]) => !names.some((name) => words.test(name)));
  for (const section of all("section")) {
    for (const [words, meaning] of ours) {
      const texts = all(".lead, li, .caption, thead th", section).flatMap((each) => [...each.childNodes]);
      const text = texts.find((each) => each instanceof Text && words.test(each.data));
      if (!text) continue;
      const { index, 0: found } = words.exec(text.data), part = text.splitText(index);
      part.splitText(found.length);
      part.replaceWith(definedTerm(found, meaning));
    }
  }
  addEventListener("keydown", ({ key }) => key == "Escape" && hideTooltip());
}

// Its meaning shows at the pointer, or under the term while the keyboard is on it.
function definedTerm(text, meaning) {
  const term = element("dfn", { tabIndex: 0, ariaDescription: meaning, onpointerleave: hideTooltip, onblur: hideTooltip }, text);
  term.onpointermove = (event) => showTooltip(event, meaning);
  term.onfocus = () => requestAnimationFrame(() => { // after the scroll that focusing may cause
    const { left, bottom } = term.getBoundingClientRect();
    showTooltip({ clientX: left, clientY: bottom - 10 }, meaning);
  });
  return term;
}

function followPointer(chart, controls, isClickable) {
  chart.addEventListener("pointerleave", hideTooltip);
  chart.addEventListener("pointermove", (event) => {
    hideTooltip();
    const mark = markAt(chart, event);
    chart.classList.toggle("clickable", Boolean(mark && isClickable(mark.item.datum)));
    if (!mark) return;
    showTooltip(event, tooltipTable(mark.item.tooltip, controls));
    if (isLine(mark.shape)) mark.shape.dataset.hovered = "";
    markPoint(mark);
  });
}
