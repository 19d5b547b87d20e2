import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { type TestContext, test } from "node:test";
import {
  AuthenticationError,
  Sandbox,
  type SandboxListOpts,
  SandboxNotFoundError,
  type SandboxOpts,
  Template,
  waitForPort,
} from "e2b";
import { anHour, context, drain, eventually } from "./helpers.ts";

async function create(t: TestContext, options: SandboxOpts = {}, template = "base") {
  const sandbox = await Sandbox.create(template, { ...anHour, ...options });
  t.after(() => sandbox.kill());
  return sandbox;
}

function visit(sandbox: Sandbox, port: number, more: Record<string, string> = {}) {
  const headers = { "E2b-Sandbox-Id": sandbox.sandboxId, "E2b-Sandbox-Port": String(port), ...more };
  return fetch(`${process.env.E2B_SANDBOX_URL}/index.txt`, { headers });
}

test("pause, resume and kill", async (t) => {
  const sandbox = await create(t);
  const { pid } = await sandbox.commands.run("cat", { background: true, stdin: true, timeoutMs: 0 });
  assert.deepEqual([await sandbox.pause(), await sandbox.pause(), await sandbox.isRunning()], [true, false, false]);
  const resumed = await Sandbox.connect(sandbox.sandboxId, anHour);
  const handle = await resumed.commands.connect(pid);
  await sandbox.commands.sendStdin(pid, "kept");
  assert.equal(await eventually(() => handle.stdout), "kept");

  assert.deepEqual([await sandbox.kill(), await sandbox.kill(), await sandbox.isRunning()], [true, false, false]);
  await assert.rejects(handle.wait(), { name: /^(Timeout|SandboxNotRunning)Error$/ });
  await assert.rejects(sandbox.getInfo(), SandboxNotFoundError);
});

test("fork and list", async (t) => {
  const metadata = { "run id": `a b&c=d%20+${randomUUID()}` };
  const source = await create(t, { metadata });
  await source.files.write("state", "kept");
  const [child] = await source.fork(anHour);
  assert(child instanceof Sandbox);
  t.after(() => child.kill());
  assert.equal(await child.files.read("state"), "kept");
  await child.pause();

  const listed = async (query: SandboxListOpts["query"]) =>
    (await drain(Sandbox.list({ query, limit: 1 }))).map(({ sandboxId }) => sandboxId);
  assert.deepEqual(await listed({ metadata }), [child.sandboxId, source.sandboxId]);
  assert.deepEqual(await listed({ metadata, state: ["running"] }), [source.sandboxId]);
});

test("snapshots and metrics", async (t) => {
  const source = await create(t);
  await source.files.write("state", "kept");
  const { snapshotId } = await source.createSnapshot();
  const listed = (await drain(source.listSnapshots())).map((snapshot) => snapshot.snapshotId);
  assert.deepEqual(listed, [snapshotId]);
  assert.equal(await (await create(t, {}, snapshotId)).files.read("state"), "kept");
  assert.deepEqual([await Sandbox.deleteSnapshot(snapshotId), await Sandbox.deleteSnapshot(snapshotId)], [true, false]);

  const { memUsed, memTotal } = await eventually(async () => (await source.getMetrics()).at(-1));
  assert(0 < memUsed && memUsed < memTotal);
});

test("a built template serves at once, in private, and wakes on traffic", async (t) => {
  const name = `ts-${randomUUID()}`;
  const template = Template({ fileContextPath: context({ "site/part.txt": "copied" }) })
    .fromTemplate("base")
    .setEnvs({ STEP: "built" })
    .setWorkdir("/home/user/site")
    .copy("site", ".")
    .runCmd('echo "$(<part.txt) and $STEP" | tee index.txt')
    .setStartCmd("python3 -m http.server 8000", waitForPort(8000));
  let logs = "";
  await Template.build(template, name, {
    onBuildLogs: ({ message }) => {
      logs += `${message}\n`;
    },
  });
  assert.match(logs, /copied and built/);

  const sandbox = await create(
    t,
    { network: { allowPublicTraffic: false }, lifecycle: { onTimeout: "pause", autoResume: true } },
    name,
  );
  assert.equal((await sandbox.commands.run("echo $STEP $PWD")).stdout, "built /home/user/site\n");
  await sandbox.pause();
  assert.equal((await visit(sandbox, 8000)).status, 403);
  assert.equal((await sandbox.getInfo()).state, "paused");
  const token = { "E2B-Traffic-Access-Token": sandbox.trafficAccessToken ?? "" };
  assert.equal(await (await visit(sandbox, 8000, token)).text(), "copied and built\n");
  assert.equal((await visit(sandbox, 8001, token)).status, 502);
});

test("errors", async () => {
  await assert.rejects(Sandbox.create({ apiKey: "e2b_0123" }), AuthenticationError);
  await assert.rejects(Sandbox.create("no-such-template"), /404.*no-such-template.*does not exist/);
  await assert.rejects(Sandbox.create({ metadata: { big: "x".repeat(1 << 20) } }), /413.*1048576 bytes/);
});
