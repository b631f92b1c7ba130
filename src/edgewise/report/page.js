// Draws the figures, and ties their controls to the charts' parameters.
async function draw(figures) {
  const controls = [];
  const show = (state) => (document.body.dataset.state = state);

  // Each choice is a control and a place among its values. Controls with the same name and values move together.
  async function choose(...choices) {
    show("drawing");
    const views = new Set();
    for (const [chosen, place] of choices) {
      for (const { input, name, values, view } of controls.filter((control) => control.key === chosen.key)) {
        input.value = place;
        if (input.dataset.texts) input.nextElementSibling.value = JSON.parse(input.dataset.texts)[place];
        views.add(view.signal(name, values[place]));
      }
    }
    await Promise.all([...views].map((view) => view.resize().runAsync()));
    show("drawn");
  }

  async function save(view, name) {
    const link = document.createElement("a");
    link.href = URL.createObjectURL(new Blob([await view.toSVG()], { type: "image/svg+xml" }));
    link.download = `${name}.svg`;
    link.click();
  }

  if (window.frameElement) {
    const fit = () => (frameElement.style.height = `${document.documentElement.offsetHeight + 1}px`);
    new ResizeObserver(fit).observe(document.documentElement);
  }
  const starts = [];
  for (const { name, definition, clicks } of figures) {
    const section = document.getElementById(name);
    const options = { mode: "vega-lite", actions: false, renderer: "svg" };
    const { view } = await vegaEmbed(section.querySelector(".chart"), definition, options);
    view.logLevel(1); // errors only from here on: Vega would warn of a choice that leaves a chart empty
    const own = [...section.querySelectorAll("[data-control]")].map((input) => {
      const { control: name, values } = input.dataset;
      return { input, name, view, values: JSON.parse(values), key: name + values };
    });
    controls.push(...own);
    section.querySelector("button").addEventListener("click", () => save(view, name));
    starts.push(() => {
      for (const control of own) {
        control.input.disabled = false;
        control.input.addEventListener("input", () => choose([control, control.input.value]));
      }
      view.addEventListener("click", (event, item) => {
        const places = own.map((control) => [control, control.values.indexOf(item?.datum?.[clicks[control.name]])]);
        choose(...places.filter(([, place]) => place >= 0));
      });
    });
    await new Promise((resolve) => setTimeout(resolve)); // lets the browser show each chart as it is done
  }
  starts.forEach((start) => start()); // only now, or a chart drawn later would miss a choice
  show("drawn");
}
