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
  const { name, spec, clicks, explorer } = figure;
  const section = document.getElementById(name), chart = section.querySelector(".chart"), own = controls.of(section);
  for (const param of spec.params) param.value = controls.named(param.name, own)?.value ?? param.value;
  const options = { mode: "vega-lite", actions: false, renderer: "svg", tooltip() {} }; // hover.js shows the tooltips
  const { view } = await vegaEmbed(chart, spec, options);
  view.logLevel(1); // errors only from here on: Vega would warn of a choice that leaves a chart empty
  const redraw = () => own.reduce((_, control) => view.signal(control.name, control.value), view).resize().runAsync();
  for (const control of own) control.listeners.push(redraw);

  const clicked = clicks.map((each) => controls.named(each, own) ?? controls.named(each)).filter(Boolean);
  const choicesOf = (datum) =>
    clicked.map((each) => [each, each.withValue(datum[each.name])]).filter(([, position]) => position !== undefined);
  followPointer(chart, own, (datum) => choicesOf(datum).length > 0);
  chart.addEventListener("click", (event) => {
    const mark = markAt(chart, event);
    if (!mark) return controls.choose(...own.filter(({ texts }) => !texts).map((box) => [box, ""]));
    const choices = choicesOf(mark.item.datum), elsewhere = choices.find(([control]) => !own.includes(control));
    controls.choose(...choices);
    elsewhere?.[0].inputs[0].closest("section").scrollIntoView();
  });

  offerSaving(section, figure, own);
  if (explorer) new Explorer(section, explorer, controls);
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
