// Draws the figures, and ties each control to every chart that has a parameter of its name.
async function draw(figures) {
  const inputs = [...document.querySelectorAll("[data-control]")];
  const valuesOf = (input) => JSON.parse(input.dataset.values);
  const views = [];

  async function choose(chosen) {
    for (const input of inputs.filter((input) => input.dataset.control in chosen)) {
      input.value = valuesOf(input).indexOf(chosen[input.dataset.control]);
      if (input.dataset.texts) input.nextElementSibling.value = JSON.parse(input.dataset.texts)[input.value];
    }
    document.body.dataset.state = "drawing";
    for (const { view, names } of views) {
      const own = names.filter((name) => name in chosen);
      own.forEach((name) => view.signal(name, chosen[name]));
      if (own.length) await view.resize().runAsync();
    }
    document.body.dataset.state = "drawn";
  }

  for (const { name, definition, clicks } of figures) {
    const place = document.getElementById(name).querySelector(".chart");
    const { view } = await vegaEmbed(place, definition, { mode: "vega-lite", actions: false, renderer: "svg" });
    views.push({ view, names: definition.params.map((param) => param.name) });
    view.addEventListener("click", (event, item) => {
      const set = Object.entries(clicks).filter(([, field]) => item?.datum?.[field] !== undefined);
      if (set.length) choose(Object.fromEntries(set.map(([control, field]) => [control, item.datum[field]])));
    });
    await new Promise((resolve) => setTimeout(resolve)); // lets the browser show each as it is done
  }
  for (const input of inputs) {
    input.addEventListener("input", () => choose({ [input.dataset.control]: valuesOf(input)[input.value] }));
  }
  document.body.dataset.state = "drawn";
}
