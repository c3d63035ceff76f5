// Only compiled: a guarded function keeps its types, and src is what index.d.ts says.
import * as declared from "idem-once";
import * as source from "../src/index.js";

type Same<A, B> = (<T>() => T extends A ? 1 : 2) extends <T>() => T extends B ? 1 : 2 ? true : false;
export declare function typeOf<Got>(value: Got): { is<Want>(...differs: Same<Got, Want> extends true ? [] : [never]): void };

source satisfies typeof declared;
true satisfies Same<keyof source.Idem, keyof declared.Idem>;
true satisfies Same<keyof InstanceType<typeof source.IdemError>, keyof declared.IdemError>;

const idem = new declared.Idem({ lease: 10 });
const refund = async (args: { order: string }, context: { tenant: string }) => ({ id: context.tenant + args.order });
const caller = { tenant: "acme" };

const once = idem.once({ name: "refund", scope: (_, { tenant }) => tenant, lookup: ({ order }) => ({ id: order }) }, refund);
typeOf(await once({ order: "1", repeat_of: "id" }, caller)).is<{ id: string }>();
// @ts-expect-error order is a string
await once({ order: 1 }, caller);
// @ts-expect-error the context is missing
await once({ order: "1" });
// @ts-expect-error a look-up returns what the function does
idem.once({ name: "refund", lookup: () => 5 }, refund);
// @ts-expect-error there is no such setting
idem.once({ name: "refund", field: ["order"] }, refund);

const tool = idem.tool({ name: "refund" }, refund);
typeOf(await tool({ order: "1" }, caller)).is<{ id: string } | string>();

const scopedOutside = idem.once({ name: "count", scope: (args) => args.task }, (args: { task: string }) => args.task.length);
typeOf(await scopedOutside({ task: "a" })).is<number>();

const stream = idem.once({ name: "stream" }, async function* (args: { n: number }) {
  yield args.n;
});
typeOf(await stream({ n: 1 })).is<number>();
