// @ts-check
// Everything from the API becomes a text node, and the key stays in this module.

/**
 * @typedef {{operation: string, count: number, seconds: number, failures: number,
 *   buckets: {upToSeconds: number, count: number}[]}} Latency
 * @typedef {{sandboxes: Record<string, number>, latencies: Latency[],
 *   endings: {reason: string, infrastructure: boolean, count: number}[],
 *   storage?: Record<string, number>, repository?: Record<string, number>}} Overview
 * @typedef {{sandboxID: string, alias: string, state: string, idle?: boolean, cpuCount: number, memoryMB: number,
 *   startedAt: string, metadata: Record<string, string>}} Sandbox
 * @typedef {{id: string, parent?: string, kind: string, name: string, state?: string, head?: boolean}} LineageNode
 */

const refreshMs = 3000;
const maxRows = 1000;

let key = "";
let family = "";
let timer = 0;
let turn = 0;
/** @type {Sandbox[]} */
let sandboxes = [];
/** @type {Map<string, string>} */
const drawn = new Map();

/** @param {string} selector */
const find = (selector) => /** @type {HTMLInputElement} */ (document.querySelector(selector));

/** @param {string} tag @param {string} className @param {(Node | string)[]} children */
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

/**
 * Leaves a part alone unless its facts have changed, so that selection and focus stay.
 * @param {string} selector @param {unknown} facts @param {() => Node[]} draw
 */
function show(selector, facts, draw) {
  const text = JSON.stringify(facts);
  if (drawn.get(selector) !== text) find(selector).replaceChildren(...draw());
  drawn.set(selector, text);
}

/** @param {number} count */
function bytes(count) {
  const power = Math.min(5, Math.floor(Math.log2(Math.max(1, count)) / 10));
  return `${(count / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power]}`;
}

/** @param {number} seconds */
const duration = (seconds) => (seconds < 1 ? `${+(seconds * 1000).toPrecision(3)} ms` : `${+seconds.toPrecision(3)} s`);

/** @param {string} title @param {string} figure @param {string} note */
const card = (title, figure, note) =>
  element("article", "", element("h3", "", title), element("p", "figure", figure), element("p", "note", note));

/** @param {Overview} overview */
function figures({ sandboxes: n, endings, storage: s, repository: r }) {
  const ours = endings.filter((e) => e.infrastructure).reduce((sum, e) => sum + e.count, 0);
  return [
    card("Sandboxes", `${n.running} running`, `${n.idle} idle, ${n.paused} paused, ${n.starting} starting`),
    card(
      "Lost to infrastructure",
      `${ours}`,
      endings.map((e) => `${e.count} ${e.reason}`).join(", ") || "None has ended",
    ),
    s
      ? card(
          "Cache hit rate",
          `${(s.hitRate * 100).toFixed(1)}%`,
          `${s.misses} misses; ${bytes(s.cacheBytes)} cached, ${bytes(s.stagingBytes)} in staging`,
        )
      : card("Cache hit rate", "–", "The block server does not answer"),
    r
      ? card(
          "Repository savings",
          `${(r.dataBytes / Math.max(1, r.storedBytes)).toFixed(1)}×`,
          `${bytes(r.dataBytes)} in ${r.names} names, stored in ${bytes(r.storedBytes)}`,
        )
      : card("Repository savings", "–", "Being measured"),
  ];
}

/** @param {Latency} latency */
function histogram({ operation, count, seconds, failures, buckets }) {
  const rows = buckets.map((b) => ({ label: `≤ ${duration(b.upToSeconds)}`, count: b.count }));
  rows.push({ label: "longer", count: count - rows.reduce((sum, row) => sum + row.count, 0) });
  const most = Math.max(...rows.map((row) => row.count));
  const used = rows.slice(
    rows.findIndex((row) => row.count),
    rows.findLastIndex((row) => row.count) + 1,
  );
  const cells = used.flatMap((row) => {
    const bar = element("span", "bar");
    bar.style.width = `${(100 * row.count) / most}%`;
    return [element("span", "", row.label), bar, element("span", "", `${row.count}`)];
  });
  const note = `${count} done${count ? `, mean ${duration(seconds / count)}` : ""}; ${failures} failed`;
  return element(
    "article",
    "",
    element("h3", "", operation),
    element("p", "note", note),
    element("div", "bars", ...cells),
  );
}

function showSandboxes() {
  const filter = find("#filter").value.toLowerCase();
  const rows = sandboxes
    .map((s) => [
      s.sandboxID,
      s.alias,
      s.idle ? "idle" : s.state,
      `${s.cpuCount} CPU, ${bytes(s.memoryMB * 2 ** 20)}`,
      new Date(s.startedAt).toLocaleString(),
      Object.entries(s.metadata)
        .map((pair) => pair.join("="))
        .join(", "),
    ])
    .filter((cells) => cells.join(" ").toLowerCase().includes(filter));
  show("#sandboxes", rows, () =>
    rows.map(([id, ...cells]) => {
      const button = element("button", "", id);
      button.title = "Show its family in the lineage";
      button.onclick = () => showFamily(id);
      const rest = cells.map((text, i) => Object.assign(element("td", i === 1 ? text : "", text), { title: text }));
      return element("tr", "", element("td", "", button), ...rest);
    }),
  );
  const limited = sandboxes.length >= maxRows ? `Only the newest ${maxRows} are listed.` : "";
  find("#more").textContent = limited || (rows.length ? "" : "There are none.");
}

/**
 * A checkpoint that is an only child follows its parent without further indentation.
 * @param {LineageNode[]} nodes
 */
function lineage(nodes) {
  const children = Map.groupBy(nodes, (n) => n.parent ?? "");
  const indents = new Map([["", ""]]);
  const lines = nodes.slice(0, maxRows).map((n) => {
    const siblings = children.get(n.parent ?? "") ?? [];
    const indent = indents.get(n.parent ?? "") ?? "";
    let [lead, below] = siblings.at(-1) === n ? ["└─ ", "   "] : ["├─ ", "│  "];
    if (!n.parent) [lead, below] = ["", ""];
    else if (siblings.length === 1 && n.kind === "checkpoint" && n.parent.includes("/")) [lead, below] = ["", ""];
    indents.set(n.id, indent + below);
    const label = { checkpoint: `#${n.id.split("/")[1]} `, snapshot: "snapshot " }[n.kind] ?? "";
    const state = element("span", n.state ?? "note", n.state ?? (n.head ? "(head)" : ""));
    return element("li", "", indent + lead + label, element("bdi", "", n.name.replace(/\s/g, " ")), " ", state);
  });
  if (nodes.length > maxRows) lines.push(element("li", "note", "… choose a sandbox above to see its family"));
  return lines;
}

/** @param {string} path */
async function get(path) {
  const reply = await fetch(`../${path}`, { headers: { "X-API-Key": key }, cache: "no-store" });
  const body = await reply.json();
  if (reply.status === 401) key = "";
  if (reply.status === 404) family = "";
  if (!reply.ok) throw new Error(body.message);
  return { body, next: reply.headers.get("X-Next-Token") };
}

async function listSandboxes() {
  /** @type {Sandbox[]} */
  const all = [];
  for (let token = ""; ; ) {
    const { body, next } = await get(`v2/sandboxes?nextToken=${encodeURIComponent(token)}`);
    if (all.push(...body) >= maxRows || !next) return all;
    token = next;
  }
}

async function refresh() {
  clearTimeout(timer);
  const mine = ++turn;
  let failure = "";
  try {
    const [overview, tree, list] = await Promise.all([
      get("overview"),
      get(`lineage?sandboxID=${family}`),
      listSandboxes(),
    ]);
    if (mine !== turn) return;
    const { latencies } = /** @type {Overview} */ (overview.body);
    show("#figures", overview.body, () => figures(overview.body));
    show("#latencies", latencies, () =>
      latencies.length ? latencies.map(histogram) : [element("p", "note", "Nothing yet.")],
    );
    show("#lineage", tree.body, () => lineage(tree.body));
    sandboxes = list;
    showSandboxes();
  } catch (error) {
    if (mine !== turn) return;
    failure = `Not updated: ${/** @type {Error} */ (error).message}`;
  }
  find("#status").textContent = failure || `Updated at ${new Date().toLocaleTimeString()}`;
  find("#status").className = failure ? "failed" : "";
  find("#login").hidden = key !== "" && drawn.size > 0;
  find("main").hidden = !find("#login").hidden;
  find("#everyone").hidden = !family;
  if (key) timer = window.setTimeout(refresh, refreshMs);
}

/** @param {string} id */
async function showFamily(id) {
  family = id;
  await refresh();
  find("#lineage").scrollIntoView();
}

find("#login").onsubmit = (event) => {
  event.preventDefault();
  key = find("#key").value.trim();
  find("#key").value = "";
  void refresh();
};
find("#filter").oninput = showSandboxes;
find("#everyone").onclick = () => showFamily("");
