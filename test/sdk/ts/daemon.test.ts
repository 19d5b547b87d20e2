import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { after, test } from "node:test";
import {
  AuthenticationError,
  CommandExitError,
  FileNotFoundError,
  type FilesystemEvent,
  FileType,
  InvalidArgumentError,
  Sandbox,
  TimeoutError,
} from "e2b";
import { anHour, eventually } from "./helpers.ts";

const sandbox = await Sandbox.create({ ...anHour, envs: { GREETING: 'it\'s "quoted"\n$HOME' } });
after(() => sandbox.kill());
const { commands, files, pty } = sandbox;
const data = new Uint8Array(randomBytes(1 << 20));

test("commands", async () => {
  assert.equal((await commands.run('printf %s "$GREETING"')).stdout, 'it\'s "quoted"\n$HOME');
  let streamed = "";
  await commands.run("echo $A; pwd; whoami", {
    envs: { A: "größe" },
    cwd: "/tmp",
    user: "root",
    onStdout: (text) => {
      streamed += text;
    },
  });
  assert.equal(streamed, "größe\n/tmp\nroot\n");
  await assert.rejects(commands.run("echo bad >&2; exit 3"), { exitCode: 3, stderr: "bad\n" });
  await assert.rejects(commands.run("sleep 1000", { timeoutMs: 1000 }), TimeoutError);
  await assert.rejects(commands.run("true", { user: "nobody-here" }), AuthenticationError);
  await assert.rejects(commands.run("true", { cwd: "/nowhere" }), InvalidArgumentError);
});

test("stdin, after reconnecting", async () => {
  const first = await commands.run("cat", { background: true, stdin: true });
  await first.disconnect();
  const second = await commands.connect(first.pid);
  await commands.sendStdin(first.pid, "text");
  await commands.closeStdin(first.pid);
  assert.equal((await second.wait()).stdout, "text");
});

test("list and kill", async () => {
  const handle = await commands.run("sleep 1000", { background: true });
  assert.equal((await commands.list()).find(({ pid }) => pid === handle.pid)?.args.at(-1), "sleep 1000");
  assert(await handle.kill());
  await assert.rejects(handle.wait(), CommandExitError);
  assert(!(await commands.kill(handle.pid)));
});

test("a terminal", async () => {
  let screen = "";
  const onData = (bytes: Uint8Array) => {
    screen += Buffer.from(bytes).toString();
  };
  const handle = await pty.create({ rows: 24, cols: 80, onData, timeoutMs: 0 });
  await pty.resize(handle.pid, { rows: 50, cols: 132 });
  await pty.sendInput(handle.pid, Buffer.from("echo size $(stty size); exit 7\n"));
  await assert.rejects(handle.wait(), { exitCode: 7 });
  assert.match(screen, /size 50 132\r\n/);
});

for (const options of [{}, { useOctetStream: true }, { gzip: true }]) {
  test(`write and read with ${JSON.stringify(options)}`, async () => {
    const name = `größe 100%+&${Object.keys(options)}`;
    assert.equal((await files.write(`a dir/${name}`, data.buffer, options)).path, `/home/user/a dir/${name}`);
    assert.deepEqual(await files.read(`a dir/${name}`, { format: "bytes", gzip: options.gzip }), data);
  });
}

test("streamed files", async () => {
  await files.write("streamed", new Blob([data]).stream());
  assert.deepEqual(await new Response(await files.read("streamed", { format: "stream" })).bytes(), data);
});

test("directories, owners and metadata", async () => {
  const entries = ["tree/a", "tree/b/c"].map((path) => ({ path, data: path }));
  await files.write(entries, { metadata: { origin: "a test" } });
  assert.deepEqual([await files.makeDir("tree/d"), await files.makeDir("tree/d")], [true, false]);
  await files.rename("tree/a", "tree/d/e");
  const names = (await files.list("tree", { depth: 2 })).map(({ name }) => name);
  assert.deepEqual(names, ["b", "c", "d", "e"]);
  const { type, size, mode, owner, metadata } = await files.getInfo("tree/d/e");
  assert.deepEqual([type, size, mode, owner, metadata], [FileType.FILE, 6, 0o644, "user", { origin: "a test" }]);

  await files.remove("tree");
  assert(!(await files.exists("tree")));
  await assert.rejects(files.read("tree/b/c"), FileNotFoundError);
  await assert.rejects(files.list("tree"), FileNotFoundError);
  await assert.rejects(files.write("file", "", { user: "nobody-here" }), AuthenticationError);
});

test("watching", async () => {
  const events: FilesystemEvent[] = [];
  await files.makeDir("watched/deep");
  const watch = await files.watchDir("watched", (event) => void events.push(event), { recursive: true, timeoutMs: 0 });
  await files.write("watched/deep/file", "text");
  await files.remove("watched/deep/file");
  await eventually(() => events.some(({ type }) => type === "remove"));
  await watch.stop();
  const seen = new Set(events.map(({ type, name }) => `${type} ${name}`));
  for (const type of ["create", "write", "remove"]) assert(seen.has(`${type} deep/file`), type);
});

test("signed URLs", async () => {
  const body = new FormData();
  body.set("file", new Blob([data]));
  const upload = await sandbox.uploadUrl("signed a+b", { useSignatureExpiration: 3600 });
  assert.equal((await fetch(upload, { method: "POST", body })).status, 200);
  assert.deepEqual(await (await fetch(await sandbox.downloadUrl("signed a+b"))).bytes(), data);
  const expired = await fetch(await sandbox.downloadUrl("signed a+b", { useSignatureExpiration: -3600 }));
  assert.deepEqual(await expired.json(), { code: 401, message: "signature is already expired" });
});
