import assert from "node:assert/strict";
import { mkdirSync, mkdtempSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { setTimeout } from "node:timers/promises";

for (const name of ["E2B_API_URL", "E2B_DOMAIN", "E2B_API_KEY"]) {
  assert(process.env[name], `set ${name}, or the SDK turns to E2B's own service`);
}

export const anHour = { timeoutMs: 3_600_000 };

/** Returns the first true result. The runner's timeout bounds the wait. */
export async function eventually<T>(attempt: () => T | Promise<T>): Promise<NonNullable<T>> {
  for (;;) {
    const result = await attempt();
    if (result) return result;
    await setTimeout(100);
  }
}

export async function drain<T>(pages: { hasNext: boolean; nextItems(): Promise<T[]> }): Promise<T[]> {
  const items: T[] = [];
  while (pages.hasNext) items.push(...(await pages.nextItems()));
  return items;
}

/** Writes a build context into a new directory below the current one. */
export function context(files: Record<string, string>): string {
  const root = mkdtempSync(join(process.cwd(), "context-"));
  for (const [name, text] of Object.entries(files)) {
    mkdirSync(dirname(join(root, name)), { recursive: true });
    writeFileSync(join(root, name), text);
  }
  return root;
}
