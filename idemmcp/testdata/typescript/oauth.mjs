// Signs in with one of the official TypeScript clients, calls send, and prints the result.
//
//   node oauth.mjs v1|v2 URL
const [sdk, url] = process.argv.slice(2);
const modules = sdk === "v1"
  ? ["index", "auth", "streamableHttp"].map((name) => `@modelcontextprotocol/sdk/client/${name}.js`)
  : ["@modelcontextprotocol/client"];
const { Client, StreamableHTTPClientTransport, UnauthorizedError } =
  Object.assign({}, ...(await Promise.all(modules.map((name) => import(name)))));

const saved = {};
const authProvider = {
  redirectUrl: "http://127.0.0.1/done",
  clientMetadata: { redirect_uris: ["http://127.0.0.1/done"] },
  clientInformation: () => ({ client_id: "test" }),
  tokens: () => saved.tokens,
  saveTokens: (tokens) => { saved.tokens = tokens; },
  codeVerifier: () => saved.verifier,
  saveCodeVerifier: (verifier) => { saved.verifier = verifier; },
  redirectToAuthorization: () => {}, // the test's authorization server takes any code
};
const transport = () => new StreamableHTTPClientTransport(new URL(url), { authProvider });
const newClient = () => new Client({ name: "test", version: "1" });

const first = transport();
await newClient().connect(first).then(
  () => { throw new Error("let in without a token"); },
  (error) => { if (!(error instanceof UnauthorizedError)) throw error; },
);
await first.finishAuth("code");

const client = newClient();
await client.connect(transport());
console.log(JSON.stringify(await client.callTool({ name: "send", arguments: {} })));
await client.close();
