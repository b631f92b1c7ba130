// The page's controls, which are also kept in its address, so that a reload or a link shows the same.

// All the inputs that have one name and the same texts. `position` is an index into those, or what was typed.
class Control {
  constructor(input, key) {
    const { control, label, values, texts } = input.dataset;
    Object.assign(this, { key, label, name: control, inputs: [], listeners: [] });
    if (texts) Object.assign(this, { values: JSON.parse(values), texts: JSON.parse(texts) });
    this.start = this.position = this.positionOf(input);
  }

  get value() { return this.texts ? this.values[this.position] : this.position; }
  get text() { return this.texts ? this.texts[this.position] : this.position; }
  positionOf(input) { return this.texts ? Number(input.value) : input.value.trim().toLowerCase(); }

  // These give undefined for a choice that the control does not offer.
  withValue(value) { return this.find(this.values, value); }
  withText(text) { return this.find(this.texts, text); }
  find(choices, wanted) { return !choices ? wanted : choices.includes(wanted) ? choices.indexOf(wanted) : undefined; }

  moveTo(position) {
    this.position = position;
    for (const input of this.inputs) {
      if (this.positionOf(input) !== position) input.value = position;
      if (input.type == "range") input.nextElementSibling.value = this.text;
    }
  }
}

class Controls {
  constructor() {
    const byChoices = new Map();
    this.every = [];
    this.drawing = Promise.resolve();
    for (const input of all("[data-control]")) {
      const { control: name, texts } = input.dataset;
      if (!byChoices.has(name + texts)) {
        const key = this.named(name) ? `${input.closest("section").id || this.every.length}.${name}` : name;
        this.every.push(new Control(input, key));
        byChoices.set(name + texts, this.every.at(-1));
      }
      byChoices.get(name + texts).inputs.push(input);
    }
    for (const [control, position] of this.inAddress()) control.moveTo(position);
  }

  named(name, among = this.every) { return among.find((control) => control.name == name); }

  of(section) {
    return all("[data-control]", section).map((input) => this.every.find(({ inputs }) => inputs.includes(input)));
  }

  enable() {
    for (const control of this.every) {
      for (const input of control.inputs) {
        input.disabled = false;
        input.addEventListener("input", () => this.choose([control, control.positionOf(input)]));
      }
    }
    addEventListener("hashchange", () => this.choose(...this.inAddress()));
  }

  // Each choice is a control and a position. A chart must not be run again while it runs, so choices take turns.
  choose(...choices) {
    const moved = choices.filter(([control, position]) => position !== undefined && position !== control.position);
    for (const [control, position] of moved) control.moveTo(position);
    const listeners = new Set(moved.flatMap(([control]) => control.listeners));
    document.body.dataset.state = "drawing";
    const turn = (this.drawing = this.drawing.then(async () => {
      await Promise.all([...listeners].map(async (listener) => listener())).catch(reportError);
      if (turn != this.drawing) return;
      this.writeAddress();
      document.body.dataset.state = "drawn";
    }));
    return turn;
  }

  inAddress() {
    const texts = new URLSearchParams(location.hash.slice(1));
    const position = (control) => (texts.has(control.key) ? control.withText(texts.get(control.key)) : undefined);
    return this.every.map((control) => [control, position(control) ?? control.start]);
  }

  writeAddress() {
    if (location.protocol == "about:") return; // a notebook's frame has no address of its own
    const moved = this.every.filter(({ position, start }) => position !== start);
    const address = new URL(location);
    address.hash = new URLSearchParams(moved.map(({ key, text }) => [key, text]));
    try {
      history.replaceState(null, "", address);
    } catch {} // Safari limits how often this may be done, and a later choice catches up
  }
}

// The title of a tooltip's row, with the chosen text of a control in place of its name in braces.
function titled(title, controls) {
  return title.replace(/\{(\w+)\}/g, (whole, name) => controls.find((each) => each.name == name)?.text ?? whole);
}
