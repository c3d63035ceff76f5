// An agent in Vercel's ai.
import { generateText, stepCountIs, tool } from "ai";
import { MockLanguageModelV3 } from "ai/test";
import { schema } from "./schema.mjs";

export const taskOf = (_, options) => options.experimental_context.task;

/** Returns a function that runs a task. Each of its turns gets what the model has read, and returns the calls that it makes. */
export function agent(refund) {
  return async (task, turns, abortSignal) => {
    let [turn, calls, read] = [0, 0, []];
    const model = new MockLanguageModelV3({
      async doGenerate({ prompt }) {
        const results = prompt.filter(({ role }) => role === "tool").flatMap(({ content }) => content);
        read = results.map(({ output: { value } }) => (typeof value === "string" ? value : JSON.stringify(value)));
        const content = (turns[turn++]?.(read) ?? []).map((args) => ({
          type: "tool-call", toolCallId: `call_${calls++}`, toolName: "refund", input: JSON.stringify(args),
        }));
        const finishReason = { unified: content.length > 0 ? "tool-calls" : "stop" };
        return { content, finishReason, usage: { inputTokens: {}, outputTokens: {} }, warnings: [] };
      },
    });
    await generateText({
      model,
      prompt: "Refund the order.",
      tools: { refund: tool({ inputSchema: schema, execute: refund }) },
      stopWhen: stepCountIs(10),
      experimental_context: { task },
      abortSignal,
    });
    abortSignal?.throwIfAborted();
    return read;
  };
}
