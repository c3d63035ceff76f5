// Usage: node create.mjs stripe|openai URL
// Makes one write through an SDK, and prints the id that it got and whether that was a replay.
import OpenAI from "openai";
import Stripe from "stripe";

const [sdk, url] = process.argv.slice(2);
const { hostname, port } = new URL(url);

if (sdk === "stripe") {
  const stripe = new Stripe("sk_test_local", { host: hostname, port, protocol: "http", maxNetworkRetries: 2, telemetry: false });
  const customer = await stripe.customers.create({ name: "A" });
  console.log(customer.id, customer.lastResponse.headers["idempotent-replayed"]);
} else {
  const openai = new OpenAI({ apiKey: "sk-local", baseURL: `${url}/v1`, maxRetries: 2 });
  const { data, response } = await openai.batches
    .create(
      { input_file_id: "file_1", endpoint: "/v1/responses", completion_window: "24h" },
      { headers: { "Idempotency-Key": "batch-1" } }, // this SDK sends no key of its own
    )
    .withResponse();
  console.log(data.id, response.headers.get("idempotent-replayed"));
}
