// An agent in LangGraph, with a checkpointer.
import { randomUUID } from "node:crypto";
import { AIMessage } from "@langchain/core/messages";
import { tool } from "@langchain/core/tools";
import { MemorySaver, MessagesAnnotation, START, StateGraph } from "@langchain/langgraph";
import { ToolNode, toolsCondition } from "@langchain/langgraph/prebuilt";
import { schema } from "./schema.mjs";

// Tracing is on only if one of these says so.
for (const name of Object.keys(process.env)) {
  if (/^LANG(SMITH|CHAIN)_/.test(name)) delete process.env[name];
}

export const taskOf = (_, config) => config.configurable.thread_id;

export const prompt = { messages: [{ role: "user", content: "Refund the order." }] };

/** Returns the tool's results since the user last spoke. */
export function readIn({ messages }) {
  const sinceUser = messages.slice(messages.findLastIndex(({ type }) => type === "human"));
  return sinceUser.filter(({ type }) => type === "tool").map(({ content }) => content);
}

export function graphOf(refund, turns, checkpointer = new MemorySaver()) {
  let turn = 0;
  const model = (state) => {
    const calls = (turns[turn++]?.(readIn(state)) ?? []).map((args) => ({ id: randomUUID(), name: "refund", args }));
    return { messages: [new AIMessage({ content: "", tool_calls: calls })] };
  };
  return new StateGraph(MessagesAnnotation)
    .addNode("model", model)
    .addNode("tools", new ToolNode([tool(refund, { name: "refund", schema })]))
    .addEdge(START, "model")
    .addConditionalEdges("model", toolsCondition)
    .addEdge("tools", "model")
    .compile({ checkpointer });
}

/** Is as in ai.mjs. A task is a thread. */
export function agent(refund) {
  const checkpointer = new MemorySaver();
  return async (task, turns, signal) =>
    readIn(await graphOf(refund, turns, checkpointer).invoke(prompt, { configurable: { thread_id: task }, signal }));
}
