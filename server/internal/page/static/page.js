// @ts-check
// Everything from the API becomes a text node, and the key stays in this module.

/**
 * @typedef {{operation: string, count: number, seconds: number, failures: number,
 *   buckets: {upToSeconds: number, count: number}[]}} Latency
 * @typedef {{sandboxes: Record<string, number>, latencies: Latency[],
 *   endings: {reason: string, infrastructure: boolean, count: number}[],
 *   storage?: Record<string, number>, repository?: Record<string, number>}} Overview
 * @typedef {{sandboxID: string, alias: string, state: string, idle?: boolean, cpuCount: number, memoryMB: number,
 *   startedAt: string, metadata: Record<string, string>, host?: Record<string, number>}} Sandbox
 * @typedef {{sandboxID: string, reason: string, infrastructure: boolean, endedAt: string,
 *   metadata?: Record<string, string>, usage?: Record<string, number>}} Ending
 * @typedef {{time: string, sandboxes: Record<string, number>, busyCPUs: number, memoryUsedBytes: number,
 *   stagingBytes: number}} Moment
 * @typedef {{timestamp: string, cpuUsedPct: number, host: Record<string, number>}} Sample
 * @typedef {{timestamp: string, level: string, message: string, fields: Record<string, string>}} SandboxEvent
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

/**
 * A line from zero to the highest value.
 * @param {string} title @param {[string, number][]} points @param {(value: number) => string} format
 */
function graph(title, points, format) {
  const times = points.map(([time]) => Date.parse(time));
  const most = Math.max(0, ...points.map(([, value]) => value));
  const span = Math.max(1, times[times.length - 1] - times[0]);
  const [svg, line] = ["svg", "polyline"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  svg.setAttribute("viewBox", "0 -0.05 1 1.1");
  svg.setAttribute("preserveAspectRatio", "none");
  const corners = points.map(([, value], i) => `${(times[i] - times[0]) / span},${1 - value / (most || 1)}`);
  line.setAttribute("points", corners.join(" "));
  svg.append(line);
  const since = new Date(times[0]).toLocaleTimeString();
  const note = `${format(points[points.length - 1][1])} now, at most ${format(most)} since ${since}`;
  return element("article", "", element("h3", "", title), element("p", "note", note), svg);
}

/**
 * @template T
 * @param {T[]} items @param {(item: T) => string} time
 * @param {[string, (item: T) => number, (value: number) => string][]} kinds
 */
const graphs = (items, time, kinds) =>
  (items.length ? kinds : []).map(([title, value, format]) =>
    graph(
      title,
      items.map((item) => [time(item), value(item)]),
      format,
    ),
  );

/** @param {Moment[]} moments */
const lastHour = (moments) =>
  graphs(moments, (m) => m.time, [
    ["Running", (m) => m.sandboxes.running, String],
    ["Busy CPUs", (m) => m.busyCPUs, (count) => count.toFixed(1)],
    ["Memory in use", (m) => m.memoryUsedBytes, bytes],
    ["Staging", (m) => m.stagingBytes, bytes],
  ]);

/** @param {Sample[]} all */
const samples = (all) =>
  graphs(all, (s) => s.timestamp, [
    ["Its CPUs", (s) => s.cpuUsedPct, (share) => `${share.toFixed(0)}%`],
    ["Its host memory", (s) => s.host.memoryBytes, bytes],
    ["Its host disk", (s) => s.host.diskBytes, bytes],
  ]);

/** @param {Record<string, string>} [all] */
const pairs = (all = {}) =>
  Object.entries(all)
    .map((pair) => pair.join("="))
    .join(", ");

/** @param {SandboxEvent} e */
const eventLine = (e) =>
  element(
    "li",
    e.level,
    `${new Date(e.timestamp).toLocaleTimeString()} ${e.message} `,
    element("bdi", "note", pairs(e.fields)),
  );

/** The first cell is a sandbox's ID. @param {string[]} cells @param {string[]} classes */
function tableRow([id, ...cells], classes) {
  const button = element("button", "", id);
  button.title = "Show its events, and its family in the lineage";
  button.onclick = () => showFamily(id);
  const rest = cells.map((text, i) => Object.assign(element("td", classes[i] ?? "", text), { title: text }));
  return element("tr", "", element("td", "", button), ...rest);
}

/** @param {Ending} ending */
function endingRow({ sandboxID, reason, infrastructure, endedAt, metadata, usage: u }) {
  const used = u
    ? [duration(u.runningSeconds), duration(u.cpuSeconds), bytes(u.peakMemoryBytes), bytes(u.storedBytes)]
    : ["", "", "", ""];
  const why = infrastructure ? `${reason} (infrastructure)` : reason;
  const cells = [sandboxID, why, new Date(endedAt).toLocaleString(), ...used, pairs(metadata)];
  return tableRow(cells, [infrastructure ? "error" : ""]);
}

function showSandboxes() {
  const filter = find("#filter").value.toLowerCase();
  const rows = sandboxes
    .map((s) => [
      s.sandboxID,
      s.alias,
      s.idle ? "idle" : s.state,
      `${s.cpuCount} CPU, ${bytes(s.memoryMB * 2 ** 20)}`,
      s.host ? bytes(s.host.memoryBytes) : "",
      s.host ? bytes(s.host.diskBytes) : "",
      new Date(s.startedAt).toLocaleString(),
      pairs(s.metadata),
    ])
    .filter((cells) => cells.join(" ").toLowerCase().includes(filter));
  show("#sandboxes", rows, () => rows.map((cells) => tableRow(cells, ["", cells[2]])));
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

/** @param {string} path @param {unknown} [gone] stands for what is not found */
async function get(path, gone) {
  const reply = await fetch(`../${path}`, { headers: { "X-API-Key": key }, cache: "no-store" });
  const body = await reply.json();
  if (reply.status === 401) key = "";
  if (reply.status === 404 && gone) return { body: gone, next: null };
  if (reply.status === 404) family = "";
  if (!reply.ok) throw new Error(body.message);
  return { body, next: reply.headers.get("X-Next-Token") };
}

async function listSandboxes() {
  /** @type {Sandbox[]} */
  const all = [];
  for (let token = ""; ; ) {
    const { body, next } = await get(`v2/sandboxes?usage=true&nextToken=${encodeURIComponent(token)}`);
    if (all.push(...body) >= maxRows || !next) return all;
    token = next;
  }
}

async function refresh() {
  clearTimeout(timer);
  const mine = ++turn;
  let failure = "";
  try {
    const [overview, tree, list, moments, endings, events, metrics] = await Promise.all([
      get("overview"),
      get(`lineage?sandboxID=${family}`),
      listSandboxes(),
      get("history"),
      get("endings?limit=50"),
      family ? get(`v2/sandboxes/${family}/logs`, { logs: [] }) : { body: { logs: [] } },
      family ? get(`sandboxes/${family}/metrics`, []) : { body: [] },
    ]);
    if (mine !== turn) return;
    const { latencies } = /** @type {Overview} */ (overview.body);
    show("#figures", overview.body, () => figures(overview.body));
    show("#latencies", latencies, () =>
      latencies.length ? latencies.map(histogram) : [element("p", "note", "Nothing yet.")],
    );
    show("#lineage", tree.body, () => lineage(tree.body));
    show("#history", moments.body, () => lastHour(moments.body));
    show("#endings", endings.body, () => endings.body.map(endingRow));
    show("#events", events.body, () => events.body.logs.map(eventLine));
    show("#samples", metrics.body, () => samples(metrics.body));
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
  find("#everyone").hidden = find("#chosen").hidden = !family;
  find("#chosen-title").textContent = `Sandbox ${family}`;
  if (key) timer = window.setTimeout(refresh, refreshMs);
}

/** @param {string} id */
async function showFamily(id) {
  family = id;
  await refresh();
  find("#chosen").scrollIntoView();
}

find("#login").onsubmit = (event) => {
  event.preventDefault();
  key = find("#key").value.trim();
  find("#key").value = "";
  void refresh();
};
find("#filter").oninput = showSandboxes;
find("#everyone").onclick = () => showFamily("");
