// A chart as it is now, as SVG, PNG or CSV. Each is named after the study, and says what its controls were set to.

const FONT = "Helvetica, Arial, Liberation Sans, sans-serif";
const FOR_THE_PAGE = /\b(click|point at|slider|under find|in python)\b/i; // such a sentence of a caption is no part of a key

// `tables` and `selecting` are the `Figure`'s.
function offerSaving(section, { name, spec, tables, selecting }, controls) {
  const study = document.querySelector("h1")?.textContent ?? "";
  const chosen = () => controls.filter((control) => control.text && !selecting.includes(control.name));
  const button = (label, suffix, contents) => {
    const download = [fileName(study), name].filter(Boolean).join("-") + suffix;
    const onclick = async () => element("a", { href: URL.createObjectURL(await contents()), download }).click();
    return element("button", { onclick }, label);
  };
  const picture = async () => {
    const choices = chosen().map(({ label, text }) => `${label}: ${text}`).join(" · ");
    const key = section.querySelector(".caption").textContent.trim().split(/(?<=\.)\s+/).filter((each) => !FOR_THE_PAGE.test(each));
    return labelledSvg(await redrawn(spec, controls), section.querySelector("h2").textContent, [study, choices], key.join(" "));
  };
  const table = ([part, keys]) =>
    button(`${part} CSV`.trim(), `${part && "-"}${part}.csv`, () => {
      const rows = tidyRows(section.querySelector(".chart"), spec, tables, keys, controls);
      return new Blob([asCsv(rows, keys, chosen())], { type: "text/csv" });
    });
  section.querySelector(".save").replaceChildren(
    button("SVG", ".svg", async () => new Blob([await picture()], { type: "image/svg+xml" })),
    button("PNG", ".png", async () => asPng(await picture())),
    ...tables.map(table),
  );
}

const fileName = (text) => (text.slice(0, 60).toLowerCase().match(/[\p{L}\p{N}]+/gu) ?? []).join("-");

// The chart is drawn anew, without the marks that only show what was clicked.
async function redrawn(spec, controls) {
  const values = { ...Object.fromEntries(controls.map(({ name, value }) => [name, value])), on_page: false };
  const params = spec.params.map(({ name, value }) => ({ name, value: values[name] ?? value }));
  const options = { mode: "vega-lite", actions: false, renderer: "none", logLevel: 1 };
  const { view, finalize } = await vegaEmbed(element("div"), { ...spec, params }, options);
  return view.toSVG().finally(finalize);
}

// XML cannot hold control characters, so they are written out.
const visible = (text) =>
  text.replace(/[\0-\x08\x0b-\x1f\x7f-\x9f\ufffe\uffff]/g, (c) => `\\x${c.charCodeAt(0).toString(16).padStart(2, "0")}`);

// The title and subtitles stand above the chart, and the key below it.
function labelledSvg(source, title, subtitles, key) {
  const chart = new DOMParser().parseFromString(visible(source), "image/svg+xml").documentElement;
  const ruler = Object.assign(element("canvas").getContext("2d"), { font: `12px ${FONT}` });
  const widthOf = (line) => Math.ceil(ruler.measureText(line).width) + 16, room = Math.max(chart.width.baseVal.value, 480);
  const wrapped = (text) =>
    visible(text).split(" ").filter(Boolean).reduce((lines, word) => {
      const longer = `${lines.at(-1)} ${word}`;
      return lines.length && widthOf(longer) <= room ? [...lines.slice(0, -1), longer] : [...lines, word];
    }, []);
  const make = (tag, attributes, ...children) => {
    const made = document.createElementNS(chart.namespaceURI, tag);
    Object.entries(attributes).forEach((attribute) => made.setAttribute(...attribute));
    made.append(...children);
    return made;
  };
  const texts = (lines, top) => lines.map((line, i) => make("text", { x: 8, y: top + 17 * (i + 1) }, line));
  const above = [visible(title), ...subtitles.flatMap(wrapped)], below = wrapped(key);
  const top = 17 * above.length + 10, bottom = top + chart.height.baseVal.value;
  const width = Math.max(room, ...[...above, ...below].map(widthOf)), height = bottom + 17 * below.length + 10;
  const labels = make("g", { "font-family": FONT, "font-size": 12 }, ...texts(above, 0), ...texts(below, bottom));
  labels.firstChild.setAttribute("font-weight", "bold");
  const moved = make("g", { transform: `translate(0,${top})` }, ...chart.childNodes);
  const whole = make("svg", { width, height, viewBox: `0 0 ${width} ${height}` });
  whole.append(make("rect", { width, height, fill: "white" }), labels, moved);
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

// The table that has these `keys`, from the drawn marks' tooltips, with the numbers themselves in place of their text.
// With no keys, each distinct tooltip that has a number is a row.
function tidyRows(chart, spec, tables, keys, controls) {
  const fields = fieldsByTitle(spec), rows = new Map();
  for (const { tooltip, datum } of all(".role-mark > *", chart).filter((shape) => shape.__data__).flatMap(itemsOf)) {
    const valueOf = (title) => {
      const field = fields.get(title)?.find((each) => each in datum);
      return field ? datum[field] : isMissing(tooltip[title]) ? null : tooltip[title];
    };
    const titles = Object.keys(tooltip || {}).filter((title) => title.trim() != "image");
    const [, own] = tables.find(([, each]) => each.every((key) => titles.includes(key))) ?? [];
    if (own != keys || !(keys.length || titles.some((title) => typeof valueOf(title) == "number"))) continue;
    const id = JSON.stringify((keys.length ? keys : titles).map((title) => [title, valueOf(title)]));
    const row = rows.get(id) ?? rows.set(id, new Map()).get(id);
    for (const title of titles) row.set(titled(title, controls), row.get(titled(title, controls)) ?? valueOf(title));
  }
  return [...rows.values()];
}

// A column with no value is left out. A table with no rows has only its keys.
function asCsv(rows, keys, controls) {
  const titles = [...new Set(rows.flatMap((row) => [...row.keys()]))];
  const columns = rows.length ? titles.filter((title) => rows.some((row) => csvCell(row.get(title)))) : keys;
  const header = [...columns, ...controls.map(({ label }) => `chosen ${label}`)];
  const cellsOf = (row) => [...columns.map((column) => row.get(column)), ...controls.map(({ text }) => text)];
  return [header, ...rows.map(cellsOf)].map((cells) => `${cells.map(csvCell).join(",")}\r\n`).join("");
}

// A spreadsheet would run a text that starts like a formula.
function csvCell(value) {
  if (typeof value != "string") return Number.isNaN(value) ? "" : String(value ?? "");
  const text = /^[=+\-@\t\r]/.test(value) && Number.isNaN(Number(value)) ? `'${value}` : value;
  return /[",\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}
