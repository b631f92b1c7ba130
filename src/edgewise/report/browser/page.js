// Draws the figures, and ties them and the tables to the controls.
async function draw(figures) {
  if (window.frameElement) {
    const fit = () => (frameElement.style.height = `${document.documentElement.offsetHeight + 1}px`);
    new ResizeObserver(fit).observe(document.documentElement);
  }
  const controls = new Controls();
  listContents();
  for (const template of all("template")) followControl(template, controls);
  for (const figure of figures) {
    await drawFigure(figure, controls);
    await new Promise((resolve) => setTimeout(resolve)); // lets the browser show each chart as it is done
  }
  controls.enable();
  addEventListener("scroll", hideTooltip);
  document.body.dataset.state = "drawn";
}

// A large page holds its figures as gzip, in base 64.
function unpacked(text) {
  const letters = atob(text), bytes = new Uint8Array(letters.length).map((_, i) => letters.charCodeAt(i));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

async function drawFigure(figure, controls) {
  const section = document.getElementById(figure.name), chart = section.querySelector(".chart"), own = controls.of(section);
  const redraw = await embedded(chart, figure.spec, own);
  // The first chart shrinks to fit the first screen, but only as far as it can still be read.
  chart.style.setProperty("--least-height", `${0.7 * chart.querySelector("svg").height.baseVal.value}px`);
  for (const control of own) control.listeners.push(redraw);
  followClicks(chart, figure, own, controls);
  offerSaving(section, figure, own);
  if (figure.explorer) new Explorer(section, figure.explorer, controls);
}

// Draws a chart, and gives the function that draws it again for the present state of its controls.
async function embedded(chart, spec, own) {
  const options = { actions: false, renderer: "svg", tooltip() {} }; // hover.js shows the tooltips
  for (const param of spec.params) param.value = own.find(({ name }) => name == param.name)?.value ?? param.value;
  let { view, vgSpec } = await vegaEmbed(chart, spec, { ...options, mode: "vega-lite" });
  view.logLevel(1); // errors only from here on: Vega would warn of a choice that leaves a chart empty
  // Vega measures a label only when it first draws it, so a chart whose labels follow a menu is made anew.
  const labels = JSON.stringify(spec, (key, value) => (["datasets", "params"].includes(key) ? undefined : value)).match(/"labelExpr":"[^"]*"/g);
  const naming = own.filter(({ name, texts }) => texts && labels?.some((label) => new RegExp(`\\b${name}\\b`).test(label)));
  return async () => {
    if (naming.every(({ name, value }) => view.signal(name) === value)) {
      return own.reduce((_, { name, value }) => view.signal(name, value), view).resize().runAsync();
    }
    for (const signal of vgSpec.signals) Object.assign(signal, ...own.filter(({ name }) => name == signal.name).map(({ value }) => ({ value })));
    chart.style.minHeight = `${chart.offsetHeight}px`; // or the page would jump while the chart is empty
    view.finalize();
    ({ view } = await vegaEmbed(chart, vgSpec, { ...options, mode: "vega", logLevel: 1 }));
    chart.style.minHeight = "";
  };
}

// A click on a mark sets the controls that it has fields for, and what comes of that is brought into view.
function followClicks(chart, { clicks, opens }, own, controls) {
  const clicked = clicks.map((name) => controls.named(name, own) ?? controls.named(name)).filter(Boolean);
  const choicesOf = (datum) =>
    clicked.map((each) => [each, each.withValue(datum[each.name])]).filter(([, position]) => position !== undefined);
  followPointer(chart, own, (datum) => choicesOf(datum).length > 0);
  chart.addEventListener("click", async (event) => {
    const datum = markAt(chart, event)?.item.datum;
    if (!datum) return controls.choose(...own.filter(({ texts }) => !texts).map((box) => [box, ""]));
    const choices = choicesOf(datum), { explorer } = controls, elsewhere = choices.find(([control]) => !own.includes(control));
    const isExplored = explorer && choices.some(([control]) => control == explorer.search);
    // A mark that compares two circuits says in which of them it is larger, and the explorer turns to that one.
    const circuit = isExplored && controls.named("first", own)?.texts[datum._larger_in];
    await controls.choose(...choices, ...(circuit && explorer.picker ? [[explorer.picker, explorer.picker.withText(circuit)]] : []));
    if (isExplored && explorer.section.contains(chart)) explorer.reveal(false);
    else if (isExplored && (elsewhere || opens)) explorer.reveal(true);
    else if (elsewhere) elsewhere[0].inputs[0].closest("section").scrollIntoView();
    else if (choices.length) document.getElementById(opens)?.scrollIntoView({ block: "nearest" });
  });
}

// A table's template holds every row that it can have, and which of them it has at each position of its control.
function followControl(template, controls) {
  const section = template.closest("section"), [control] = controls.of(section);
  const rows = [...template.content.children], numbers = JSON.parse(template.dataset.rows);
  const refill = () => section.querySelector("tbody").replaceChildren(...numbers[control.position].map((i) => rows[i]));
  control.listeners.push(refill);
  refill();
}

function listContents() {
  const headings = all("section > h2");
  const link = (heading) => element("button", { onclick: () => heading.parentNode.scrollIntoView() }, heading.textContent);
  if (headings.length > 4) document.querySelector("nav")?.append(...headings.map(link));
}
