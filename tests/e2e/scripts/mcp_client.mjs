// The official MCP clients against `belay mcp serve`. usage: node mcp_client.mjs handshake|stateless
import assert from "node:assert/strict";
import fs from "node:fs";

const isStateless = process.argv[2] === "stateless";
const { Client } = await import(isStateless ? "@modelcontextprotocol/client" : "@modelcontextprotocol/sdk/client/index.js");
const { StdioClientTransport } = await import(
  isStateless ? "@modelcontextprotocol/client/stdio" : "@modelcontextprotocol/sdk/client/stdio.js"
);

const options = isStateless ? { versionNegotiation: { mode: { pin: "2026-07-28" } } } : {};
const client = new Client({ name: "sdk", version: "1" }, options);
const args = ["mcp", "serve", "--allow-host-exec"];
await client.connect(new StdioClientTransport({ command: process.env.BELAY, args, env: process.env }));

async function call(tool, given) {
  const result = await client.callTool({ name: `sandbox_${tool}`, arguments: given });
  assert(!result.isError, JSON.stringify(result));
  assert.deepEqual(JSON.parse(result.content[0].text), result.structuredContent);
  return result.structuredContent;
}

const sandbox = "app";
const saved = await call("checkpoint", { sandbox, label: "whole" });
assert.deepEqual([saved.id, saved.actor, saved.rewound], ["app-ckpt-1", "sdk", false]);

const ran = await call("exec", { sandbox, command: "rm -rf data; echo broken > notes; echo out; echo err >&2; exit 3" });
assert.deepEqual([ran.exit_code, ran.stdout, ran.stderr], [3, "out\n", "err\n"]);

const diff = await call("diff", { sandbox, patch: true });
assert.deepEqual(diff.files.map((file) => `${file.change} ${file.path}`), ["removed data", "removed data/a", "modified notes"]);
assert.match(diff.patch, /\+broken/);
assert.equal((await call("read_file", { sandbox, path: "data/a", at: "whole" })).content, "kept\n");

assert.equal((await call("rewind", { sandbox, dry_run: true })).preview.undone.length, 1);
assert(!fs.existsSync("data"));
assert.equal((await call("rewind", { sandbox, to: "whole", note: "wrong directory" })).to, saved.id);
assert.equal(fs.readFileSync("data/a", "utf8") + fs.readFileSync("notes", "utf8"), "kept\nmine\n");

assert.equal((await call("checkpoint_list", { sandbox })).checkpoints.length, 3);
assert.deepEqual((await call("list", {})).sandboxes.map((own) => own.name), ["app"]);
assert.equal((await call("fork", { sandbox, name: "trial", from: "2" })).name, "trial");
assert.equal((await call("read_file", { sandbox: "trial", path: "notes" })).content, "broken\n");
console.log((await client.listTools()).tools.map((tool) => tool.name).join(" "));
await client.close();
