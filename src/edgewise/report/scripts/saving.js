// A chart as it is now, as SVG, PNG or CSV. Each says what its controls were set to.

const FONT = "Helvetica, Arial, Liberation Sans, sans-serif";

async function save(format, { name, title, view, chart, spec, controls }) {
  const chosen = controls.filter(({ text }) => text);
  let blob = new Blob([plottedValues(chart, spec, chosen)], { type: "text/csv" });
  if (format != "csv") {
    const svg = labelledSvg(await view.toSVG(), title, chosen.map(({ label, text }) => `${label}: ${text}`));
    blob = format == "svg" ? new Blob([svg], { type: "image/svg+xml" }) : await asPng(svg);
  }
  element("a", { href: URL.createObjectURL(blob), download: `${name}.${format}` }).click();
}

// XML cannot hold control characters, so they are written out.
const visible = (text) =>
  text.replace(/[\0-\x08\x0b-\x1f\x7f-\x9f\ufffe\uffff]/g, (c) => `\\x${c.charCodeAt(0).toString(16).padStart(2, "0")}`);

function labelledSvg(source, title, choices) {
  const chart = new DOMParser().parseFromString(visible(source), "image/svg+xml").documentElement;
  const ruler = Object.assign(element("canvas").getContext("2d"), { font: `bold 12px ${FONT}` });
  const widthOf = (line) => Math.ceil(ruler.measureText(visible(line)).width) + 16;
  const joined = choices.join(" · "), fits = widthOf(joined) <= chart.width.baseVal.value;
  const lines = [title, ...(fits ? [joined] : choices)].filter(Boolean), above = 17 * lines.length + 10;
  const make = (tag, attributes, ...children) => {
    const made = document.createElementNS(chart.namespaceURI, tag);
    Object.entries(attributes).forEach((attribute) => made.setAttribute(...attribute));
    made.append(...children);
    return made;
  };
  const font = (i) => ({ "font-family": FONT, "font-size": 12, "font-weight": i ? "normal" : "bold" });
  const texts = lines.map((line, i) => make("text", { x: 8, y: 17 * (i + 1), ...font(i) }, visible(line)));
  const width = Math.max(chart.width.baseVal.value, ...lines.map(widthOf)), height = chart.height.baseVal.value + above;
  const moved = make("g", { transform: `translate(0,${above})` }, ...chart.childNodes);
  const whole = make("svg", { width, height, viewBox: `0 0 ${width} ${height}` });
  whole.append(make("rect", { width, height, fill: "white" }), ...texts, moved);
  return new XMLSerializer().serializeToString(whole);
}

async function asPng(svg) {
  const image = element("img", { src: `data:image/svg+xml;charset=utf-8,${encodeURIComponent(svg)}` });
  await image.decode();
  const canvas = element("canvas", { width: 3 * image.width, height: 3 * image.height }); // about 300 dots an inch
  canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
  return new Promise((resolve) => canvas.toBlob(resolve));
}

// The fields that tooltips show under each title. A legend or an axis may give that title to another field, such as a
// sign or a logarithm, so they count only for a mark that has no tooltip of its own, and then after all tooltips.
function fieldsByTitle(spec) {
  const encodings = encodingsIn(spec), found = new Map();
  const shown = [...encodings.map(({ tooltip }) => tooltip), ...encodings.filter(({ tooltip }) => !tooltip).flatMap(Object.values)];
  for (const { field, title } of shown.flat().filter(Boolean)) {
    if (field) found.set(title || field, [...(found.get(title || field) ?? []), field]);
  }
  return found;
}

// Each mark's encoding, with what it inherits.
function encodingsIn(part, inherited = {}) {
  const encoding = { ...inherited, ...part.encoding };
  const inner = [part.layer, part.concat, part.hconcat, part.vconcat, part.spec].flat().filter(Boolean);
  return part.mark ? [encoding] : inner.flatMap((each) => encodingsIn(each, encoding));
}

// A row for each distinct tooltip of the drawn marks, with the numbers themselves in place of their text.
function plottedValues(chart, spec, controls) {
  const fields = fieldsByTitle(spec), rows = new Map(), labels = new Map();
  const chosen = controls.map(({ label, text }) => [`chosen ${label}`, text]);
  for (const { tooltip, datum } of all(".role-mark > *", chart).filter((shape) => shape.__data__).flatMap(itemsOf)) {
    const valueOf = (title) => {
      const field = fields.get(title)?.find((each) => each in datum);
      return field ? datum[field] : isMissing(tooltip[title]) ? null : tooltip[title];
    };
    const cells = Object.keys(tooltip || {}).filter((title) => title.trim() != "image").map((title) => [titled(title, controls), valueOf(title)]);
    if (cells.length) (cells.some(([, value]) => typeof value == "number") ? rows : labels).set(JSON.stringify(cells), new Map([...cells, ...chosen]));
  }
  const kept = [...(rows.size ? rows : labels).values()]; // a node's or a label's tooltip has no values
  const columns = [...new Set(kept.flatMap((row) => [...row.keys()]))];
  const lines = [columns, ...kept.map((row) => columns.map((column) => row.get(column)))];
  return lines.map((cells) => `${cells.map(csvCell).join(",")}\r\n`).join("");
}

// A spreadsheet would run a text that starts like a formula.
function csvCell(value) {
  if (typeof value != "string") return Number.isNaN(value) ? "" : String(value ?? "");
  const text = /^[=+\-@\t\r]/.test(value) && Number.isNaN(Number(value)) ? `'${value}` : value;
  return /[",\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}
