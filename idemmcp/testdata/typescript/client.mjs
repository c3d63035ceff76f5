// Times out on send_email with one of the official TypeScript clients, calls
// again, and prints the result.
//
//   node client.mjs v1|v2|v2-modern DIR URL
//   node client.mjs v1|v2|v2-modern DIR COMMAND ARGS...
import { existsSync, writeFileSync } from "node:fs";
import { join } from "node:path";

const [sdk, dir, target, ...args] = process.argv.slice(2);
const modules = sdk === "v1"
  ? ["index", "stdio", "streamableHttp"].map((name) => `@modelcontextprotocol/sdk/client/${name}.js`)
  : ["@modelcontextprotocol/client", "@modelcontextprotocol/client/stdio"];
const { Client, StdioClientTransport, StreamableHTTPClientTransport } =
  Object.assign({}, ...(await Promise.all(modules.map((name) => import(name)))));

const client = new Client(
  { name: "test", version: "1" },
  sdk === "v2-modern" ? { versionNegotiation: { mode: { pin: "2026-07-28" } } } : {},
);
await client.connect(target.startsWith("http://")
  ? new StreamableHTTPClientTransport(new URL(target))
  : new StdioClientTransport({ command: target, args, env: process.env }));
await client.listTools(); // from now on the client checks results against the output schema

const params = { name: "send_email", arguments: { to: "alice" } };
const call = (timeout) => sdk === "v1" ? client.callTool(params, undefined, { timeout }) : client.callTool(params, { timeout });

let timeouts = 0;
while (timeouts === 0 || !existsSync(join(dir, "outbox"))) {
  await call(300).then(
    (result) => { throw new Error(`answered in time: ${JSON.stringify(result)}`); },
    (error) => { if (!/timed out|timeout/i.test(error.message) || ++timeouts > 200) throw error; },
  );
}
writeFileSync(join(dir, "release"), "");
console.log(JSON.stringify(await call(60_000)));
await client.close();
