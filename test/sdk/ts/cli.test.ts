import assert from "node:assert/strict";
import { spawnSync } from "node:child_process";
import { randomUUID } from "node:crypto";
import { resolve } from "node:path";
import { test } from "node:test";
import { Template } from "e2b";
import { context } from "./helpers.ts";

const program = resolve("node_modules/.bin/e2b");

// Without a terminal the CLI does not look for updates.
function run(args: string[], input?: string) {
  return spawnSync(program, args, { encoding: "utf8", input });
}

function e2b(...args: string[]): string {
  const { status, stdout, stderr } = run(args);
  assert.equal(status, 0, stdout + stderr);
  return stdout;
}

test("a template's and a sandbox's life", async () => {
  const name = `cli-${randomUUID()}`;
  const dockerfile = `FROM ${process.env.IMAGE}\nCOPY note /note\nRUN echo built >>/note\n`;
  e2b("template", "create", name, "--path", context({ Dockerfile: dockerfile, note: "copied\n" }));
  const templates: { aliases: string[] }[] = JSON.parse(e2b("template", "list", "--format", "json"));
  assert(templates.some(({ aliases }) => aliases.includes(name)));

  e2b("sandbox", "create", "--detach", "--timeout", "3600", name);
  const list = (): { sandboxId: string }[] => JSON.parse(e2b("sandbox", "list", "--template", name, "-f", "json"));
  const [{ sandboxId }] = list();
  const { status, stdout } = run(["sandbox", "exec", sandboxId, "cat /note -; exit 3"], "piped\n");
  assert.deepEqual([status, stdout], [3, "copied\nbuilt\npiped\n"]);
  e2b("sandbox", "pause", sandboxId);
  e2b("sandbox", "resume", sandboxId);
  assert.match(e2b("sandbox", "logs", sandboxId), /started.*paused.*started/s);
  e2b("sandbox", "kill", sandboxId);
  assert.deepEqual(list(), []);

  e2b("template", "delete", "--yes", name);
  assert(!(await Template.exists(name)));
});
