import assert from "node:assert/strict";
import { test } from "node:test";
import { Sandbox } from "e2b";
import { chromium } from "playwright-core";
import { anHour } from "./helpers.ts";

const { E2B_API_URL: api = "", E2B_API_KEY: key = "", CHROMIUM, SCREENSHOT } = process.env;
const markup = `<img src=x onerror="document.title='run'"><script>document.title='run'</script>`;

test("the operator's page", async (t) => {
  const source = await Sandbox.create({ ...anHour, metadata: { [markup]: markup } });
  const path = `${api}/sandboxes/${source.sandboxId}`;
  const post = (route: string, body: object) =>
    fetch(`${path}/${route}`, { method: "POST", headers: { "X-API-Key": key }, body: JSON.stringify(body) });
  await post("checkpoints", { name: markup });
  const [{ sandbox: child }] = (await (await post("fork", { checkpointID: 1 })).json()) as [
    { sandbox: { sandboxID: string } },
  ];
  const other = await Sandbox.create(anHour);
  await other.pause();

  const args = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"];
  const browser = await chromium.launch({ executablePath: CHROMIUM, args, timeout: 0 });
  t.after(() => browser.close());
  const page = await browser.newPage();
  page.setDefaultTimeout(120_000);
  const errors: Error[] = [];
  page.on("pageerror", (error) => errors.push(error));
  const logIn = async (text: string) => {
    await page.getByLabel("API key").fill(text);
    await page.getByRole("button", { name: "Show this node" }).click();
  };
  const card = (title: string) =>
    page.locator("article", { has: page.getByRole("heading", { name: title, exact: true }) });

  await t.test("shows nothing without the key", async () => {
    await page.goto(api);
    await logIn("wrong");
    await page.getByText("wrong API key").waitFor();
    assert(!(await page.content()).includes(source.sandboxId));
  });

  await t.test("shows the node's facts", async () => {
    await logIn(key);
    await card("Repository savings").getByText("stored in").waitFor();
    assert.match(await card("Repository savings").innerText(), /[1-9]\d*\.\d×/);
    assert.match(await card("Sandboxes").innerText(), /2 running\s+0 idle, 1 paused/);
    assert.match(await card("Cache hit rate").innerText(), /\d+\.\d%/);
    assert.match(await card("create").innerText(), /2 done, mean .*≤ /s);
    assert.ok((await card("create").locator(".bar").first().boundingBox())?.width);
    assert.deepEqual(await page.locator("#lineage li").allTextContents(), [
      "base ",
      `├─ ${source.sandboxId} running`,
      `│  └─ #1 ${markup} (head)`,
      `│     └─ ${child.sandboxID} running`,
      `└─ ${other.sandboxId} paused`,
    ]);
  });

  await t.test("keeps users' text as text", async () => {
    assert.equal(await page.getByRole("cell", { name: `${markup}=${markup}` }).count(), 2);
    assert.equal(await page.locator("main img, main script").count(), 0);
    assert.equal(await page.title(), "aenv");
  });

  await t.test("filters, and follows changes", async () => {
    await page.getByLabel("Filter").fill("paused");
    assert.equal(await page.locator("#sandboxes tr").count(), 1);
    await page.getByRole("button", { name: other.sandboxId }).click();
    await page.getByRole("button", { name: "Show all families" }).waitFor();
    assert.equal(await page.locator("#lineage li").count(), 2);
    assert.match(await page.locator("#events").innerText(), /started .*paused /s);
    await other.kill();
    await card("Lost to infrastructure").getByText("1 deleted").waitFor();
    await page.locator("#endings tr", { hasText: other.sandboxId }).getByText("deleted").waitFor();
    await page.getByLabel("Filter").fill("");
    await page.getByRole("button", { name: source.sandboxId }).click();
    await card("Its host memory").getByText("MiB now").waitFor();
    assert.match((await card("Memory in use").locator("polyline").getAttribute("points")) ?? "", /^0,[\d.]+/);
    assert.match(await page.locator("#sandboxes tr").first().innerText(), /CPU, .*iB\s+[\d.]+ MiB/);
    if (SCREENSHOT) await page.screenshot({ path: SCREENSHOT, fullPage: true });
    assert.deepEqual(errors, []);
  });

  await t.test("lends its origin to no guest's file", async () => {
    await source.files.write("/tmp/page.html", markup);
    const signed = new URL(await source.downloadUrl("/tmp/page.html"));
    const reply = await page.request.get(`${api}/files${signed.search}`);
    assert.equal(await reply.text(), markup);
    assert.equal(reply.headers()["content-security-policy"], "sandbox");
  });
});
