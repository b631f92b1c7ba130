// What stands beside a drawing: the chosen node's or edge's scores, what a node does, its edges, and what a
// head attends to. `data` is made in drawing.py.
class Explorer {
  constructor(section, data, controls) {
    const own = controls.of(section);
    Object.assign(this, { section, data, controls });
    this.search = controls.named("focus", own);
    this.picker = controls.named(data.picker, own);
    controls.explorer = this;
    this.columns = new Map(data.edges.map((edge, column) => [edge, column]));
    this.suggestions = element("datalist", { id: `${section.id}-suggestions` });
    const input = section.querySelector("[type=search]");
    input.placeholder = data.nodes[1];
    input.setAttribute("list", this.suggestions.id);
    section.append(this.suggestions);
    const show = () => this.show();
    for (const control of [this.search, this.picker]) control?.listeners.push(show);
    show();
  }

  get circuit() { return this.picker?.position ?? 0; }

  // Brings what was chosen into view, with as much of its drawing as there is room for.
  reveal(fromElsewhere) {
    if (fromElsewhere) this.section.querySelector("h2").scrollIntoView();
    this.section.querySelector(".details h3")?.scrollIntoView({ block: "nearest" });
  }

  scoreOfEdge(edge, circuit) {
    const { scores, others } = this.data;
    return scores[circuit][this.columns.get(edge)] ?? (Object.hasOwn(others[circuit], edge) ? others[circuit][edge] : null);
  }

  scoreOfNode(node, circuit) { return this.data.node_scores[circuit][this.data.nodes.indexOf(node)] ?? null; }

  // The edges whose scores the page holds for the chosen circuit, each with its score.
  edges() {
    const { edges, scores, others } = this.data, row = scores[this.circuit];
    return [...row.map((score, column) => [edges[column], score]), ...Object.entries(others[this.circuit])];
  }

  show() {
    const name = this.search.value, { nodes, edges, others } = this.data;
    const isNode = nodes.includes(name), isEdge = this.columns.has(name) || others.some((each) => Object.hasOwn(each, name));
    const names = name && !isNode && !isEdge ? new Set([...nodes, ...edges, ...others.flatMap(Object.keys)]) : [];
    const matches = [...names].filter((each) => each.includes(name)).slice(0, 12);
    this.suggestions.replaceChildren(...matches.map((value) => element("option", { value })));
    const details = isNode ? this.ofNode(name) : isEdge ? this.ofEdge(name) : this.ofNothing(name, matches);
    this.section.querySelector(".details").replaceChildren(...details.filter(Boolean));
    this.section.querySelector(".attention").replaceChildren(...(isNode ? this.attentionOf(name) : []));
  }

  ofNothing(typed, matches) {
    if (matches.length) return [note("Did you mean one of these?"), element("p", {}, matches.map((each) => this.link(each)))];
    const missing = typed.includes("->") ? `The page holds no score for ${typed}: it has only large edges.` : `No node is called ${typed}.`;
    const scored = this.data.nodes.map((node) => [node, this.scoreOfNode(node, this.circuit)]);
    const shares = this.data.shares_of.map((node) => [node, this.scoreOfNode(node, this.circuit)]);
    const largest = shares.length ? shares : largestFirst(scored).slice(0, 10);
    const title = shares.length ? "The important nodes' shares" : "Nodes with the largest scores";
    return [
      note(`${typed ? missing : ""} Click a node or an edge, or search for it by name.`),
      largest.length && this.bars("largest", title, largest, (node) => this.link(node, abridged(node))),
    ];
  }

  ofNode(node) {
    const edges = largestFirst(this.edges());
    const into = edges.filter(([edge]) => endsOf(edge).target == node), from = edges.filter(([edge]) => endsOf(edge).source == node);
    const link = (edge) => {
      const { source, target } = endsOf(edge), other = source == node ? target : source;
      return this.link(other, edge.length <= LONGEST ? edge : abridged(source == node ? edge : source));
    };
    const hasScore = this.data.node_scores.some((_, circuit) => this.scoreOfNode(node, circuit) !== null);
    const [role, ...lists] = this.descriptionOf(node);
    return [
      element("h3", {}, node, " ", element("small", {}, Object.hasOwn(this.data.meanings, node) ? this.data.meanings[node] : describeNode(node))),
      role,
      hasScore && this.inEachCircuit((circuit) => this.scoreOfNode(node, circuit), this.data.node_measure),
      ...lists,
      into.length && this.bars("in", "Edges in", into, link),
      from.length && this.bars("out", "Edges out", from, link),
      !this.data.has_every_edge && note("The page holds only large edges, so any others are not listed."),
    ];
  }

  descriptionOf(node) {
    const described = this.data.descriptions[this.circuit];
    if (!described || /^(input|logits)/.test(node)) return [];
    if (!Object.hasOwn(described, node)) return this.describedElsewhere(node);
    const { text, lists } = described[node];
    return [element("p", { className: "role" }, text), ...lists.map(([title, rows]) => this.bars("role", title, rows, (name) => name))];
  }

  // The whole task has no descriptions of its own where its subtasks have, so a few of theirs are shown.
  describedElsewhere(node) {
    const others = this.circuit ? [] : [...this.data.descriptions.entries()].filter(([, each]) => Object.hasOwn(each, node));
    const role = ([circuit, each]) => {
      const onclick = () => this.controls.choose([this.picker, circuit]);
      return element("p", { className: "role" }, element("button", { onclick }, this.picker.texts[circuit]), each[node].text);
    };
    return others.length ? others.slice(0, 3).map(role) : [note(`In Python, run.describe("${node}") says what this node does.`)];
  }

  ofEdge(edge) {
    const { source, target, port } = endsOf(edge), input = { q: "the query of ", k: "the key of ", v: "the value of " }[port];
    return [
      element("h3", {}, edge),
      element("p", {}, "From ", this.link(source), " to ", input, this.link(target)),
      this.inEachCircuit((circuit) => this.scoreOfEdge(edge, circuit), "Its score"),
    ];
  }

  inEachCircuit(scoreIn, measure) {
    if (!this.picker) return this.bars("scores", measure, [["this circuit", scoreIn(0)]], (name) => name);
    const link = (text, circuit) => {
      const onclick = () => this.controls.choose([this.picker, circuit]);
      return element("button", { onclick, title: text, className: circuit == this.circuit ? "chosen" : "" }, text);
    };
    const rows = this.picker.texts.map((text, circuit) => [text, scoreIn(circuit)]);
    return this.bars("scores", `${measure}, by ${this.picker.label}`, rows, link);
  }

  link(name, text = name) {
    return element("button", { onclick: () => this.controls.choose([this.search, name]), title: name }, text);
  }

  // A row for each name and score. A score is null if it is too small for the page to hold.
  bars(kind, title, rows, label) {
    const scores = rows.map(([, score]) => score ?? 0), low = Math.min(0, ...scores);
    const percent = (size) => `${(100 * size) / (Math.max(0, ...scores) - low || 1)}%`;
    const row = ([name, score], i) => {
      const bar = element("i", { className: score < 0 ? "negative" : "" });
      Object.assign(bar.style, { marginLeft: percent(Math.min(score, 0) - low), width: percent(Math.abs(score)) });
      const cells = [label(name, i), score === null ? "small" : formatScore(score), bar];
      return element("tr", {}, cells.map((cell) => element("td", {}, cell)));
    };
    const table = element("div", { className: "scroll" }, element("table", {}, rows.map(row)));
    return element("div", { className: `bars ${kind}` }, element("h4", {}, title), table);
  }

  attentionOf(node) {
    const { prompts, no_prompts: why } = this.data;
    if (/^[as]\d+$/.test(node)) return [note(`${node} is not split into attention heads, so it has no pattern to show.`)];
    if (!/^a\d+\.h\d+$/.test(node) || !(prompts || why)) return [];
    if (!prompts) return [note(why)];
    const shown = prompts.filter(({ circuits, attention }) => circuits.includes(this.circuit) && attention[node]);
    if (!shown.length) return [note(`Attention was kept only for the heads with the largest edges here, and not for ${node}.`)];
    const key = `The underlined tokens predict the answer. The ${this.data.attended_tokens} tokens to which they attend most, on average, are shaded.`;
    return [element("h4", {}, `What ${node} attends to`), ...shown.map((prompt) => attended(prompt, node)), note(key)];
  }
}

// In a long name, such as a ResNet's, each module keeps only its initial.
const LONGEST = 24;
const abridged = (name) => (name.length > LONGEST ? name.replace(/([a-z])[a-z_]{3,}[.]/gi, "$1.") : name);
const note = (text) => element("p", { className: "note" }, text);
const largestFirst = (rows) => rows.filter(([, score]) => score).sort(([, a], [, b]) => Math.abs(b) - Math.abs(a));

function formatScore(score) {
  const text = score && Math.abs(score) < 0.001 ? score.toExponential(2) : String(Number(score.toPrecision(3)));
  return text.replaceAll("-", "−");
}

function endsOf(edge) {
  const [, source, target, port] = /^(.*)->([^<]*)(?:<(.+)>)?$/.exec(edge);
  return { source, target, port };
}

function describeNode(node) {
  const [, owner, unit, number] = /^(.+)\.([hbcn])(\d+)$/.exec(node) ?? [];
  if (unit == "h") return `head ${number} of layer ${owner.slice(1)}`;
  if (unit) return `${{ b: "block", c: "channel", n: "neuron" }[unit]} ${number} of ${owner}`;
  return { input: "the input, or its embedding", logits: "the model's output" }[node] ?? "";
}

// One prompt, with each token shaded by the head's attention to it.
function attended({ subtask, tokens, scored, attention }, head) {
  const percents = new Map(attention[head]);
  const shade = (token, position) => {
    const percent = percents.get(position), strength = Math.sqrt((percent ?? 0) / 100);
    const details = { token: JSON.stringify(token), attention: percent ? `${percent}%` : "little or none" };
    const span = element("span", { onpointerleave: hideTooltip }, token.replaceAll("\n", "↵\n"));
    span.onpointermove = (event) => showTooltip(event, tooltipTable(details, []));
    span.classList.toggle("scored", position >= tokens.length - scored);
    if (percent) Object.assign(span.style, { background: `rgb(230 159 0 / ${strength})` });
    return span;
  };
  return element("figure", {}, element("figcaption", {}, subtask), element("div", {}, tokens.map(shade)));
}
