// A refund whose reply is lost, and an agent that tries again in other words. The customer is paid once.
//
// Install the tarball that `go run ./clients/pack DIR` writes, and then run `node refund.mjs`.
import { randomUUID } from "node:crypto";
import { Idem, NotDone } from "idem-once";

const idem = new Idem();
const task = randomUUID(); // in a later task, the same refund is a new one
const bank = []; // stands in for a payment provider

async function sendRefund({ order, cents }) {
  bank.push({ id: `re_${bank.length + 1}`, order, cents });
  throw new Error("the bank's reply timed out");
}

async function findRefund({ order }) {
  const found = bank.find((refund) => refund.order === order);
  if (!found) throw new NotDone("the bank has no such refund");
  return found;
}

const refund = idem.once({ name: "refund", fields: ["order"], ignore: ["note"], scope: task, lookup: findRefund }, sendRefund);

for (const note of ["Arrived broken", "The item was damaged", "Broken on arrival"]) {
  try {
    console.log(`${note}:`, await refund({ order: "A-17", cents: 1999, note }));
  } catch (error) {
    console.log(`${note}: ${error.message}`);
  }
}
console.log(`refunds at the bank: ${bank.length}`);
