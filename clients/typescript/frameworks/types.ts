// Only compiled: a guarded function keeps its types inside a framework's tool().
import { tool as langChainTool, type ToolRuntime } from "@langchain/core/tools";
import { tool as aiTool, type InferToolOutput, type ToolExecutionOptions } from "ai";
import { Idem } from "idem-once";
import { z } from "zod";
import { typeOf } from "../test/types.mjs";

const idem = new Idem();
const schema = z.object({ order: z.string(), repeat_of: z.string().optional() });

const inAi = aiTool({
  inputSchema: schema,
  execute: idem.tool({ name: "refund", fields: ["order"] }, async ({ order }, options) => {
    typeOf(order).is<string>();
    typeOf(options).is<ToolExecutionOptions>();
    return { id: order };
  }),
});
declare const output: InferToolOutput<typeof inAi>;
typeOf(output).is<{ id: string } | string>();

// LangChain's tool() is overloaded, so TypeScript infers no parameter through a wrapper, and they need their types.
const refund = idem.tool(
  { name: "refund", scope: (_, runtime) => runtime.configurable?.thread_id },
  async ({ order }: z.infer<typeof schema>, runtime: ToolRuntime) => ({ id: order + runtime.toolCallId }),
);
const inLangGraph = langChainTool(refund, { name: "refund", schema });
typeOf(await inLangGraph.invoke({ order: "1" })).is<{ id: string } | string>();

const byNumber = idem.tool({ name: "refund" }, async (args: { order: number }) => args.order);
// @ts-expect-error the schema's order is a string
aiTool({ inputSchema: schema, execute: byNumber });
