"""Guarded tools in LangGraph, with a checkpointer. It runs in the environment of environment.yml."""

import asyncio
import os
import unittest
import uuid
from typing import Annotated

from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tools import InjectedToolCallId, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import ParentCommand
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import InjectedState, InjectedStore, ToolNode, ToolRuntime, tools_condition
from langgraph.store.base import BaseStore
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, interrupt
from scenarios import FIRST, INTENT, Scenarios, next_calls

os.environ.update(LANGSMITH_TRACING_V2="false", LANGSMITH_TRACING="false", LANGCHAIN_TRACING_V2="false")


class State(MessagesState):
    user: str


def thread_of(config):
    return config["configurable"]["thread_id"]


def results_in(state):
    return [message.content for message in state["messages"] if isinstance(message, ToolMessage)]


def agent(refund, *turns):
    script = list(turns)

    def model(state):
        calls = next_calls(script, results_in(state))
        calls = [{"name": refund.name, "args": args, "id": uuid.uuid4().hex} for args in calls]
        return {"messages": [AIMessage("", tool_calls=calls)]}

    graph = StateGraph(State)
    graph.add_node("model", model).add_node("tools", ToolNode([refund], handle_tool_errors=True))
    graph.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge("tools", "model")
    return graph.compile(checkpointer=InMemorySaver(), store=InMemoryStore())


class Plain(Scenarios, unittest.TestCase):
    def bare_refund(self, body):
        def refund(order: str, note: str, config: RunnableConfig, repeat_of: str | None = None) -> str:
            """Refund an order."""
            return body(order)

        return refund

    def invoke(self, graph, state, task="task"):
        return graph.invoke(state, {"configurable": {"thread_id": task}})

    def refund_tool(self, body, **action):
        return tool(self.idem.tool(scope=thread_of, **action)(self.bare_refund(body)))

    def converse(self, refund, *turns, task="task", user="ann"):
        return results_in(self.invoke(agent(refund, *turns), {"messages": ["Refund A."], "user": user}, task))

    def test_the_schema_is_the_bare_functions(self):
        guarded, bare = self.refund_tool(self.pay), tool(self.bare_refund(self.pay))
        self.assertEqual(guarded.tool_call_schema.model_json_schema(), bare.tool_call_schema.model_json_schema())
        self.assertEqual(list(guarded.args), ["order", "note", "repeat_of"])

    def test_an_interrupt_passes_through_and_is_resumed(self):
        def approve_and_pay(order):
            return self.pay(order if order == "B" else order + interrupt("approve?"))

        graph = agent(self.refund_tool(approve_and_pay, **INTENT), [FIRST, {**FIRST, "order": "B"}])
        paused = self.invoke(graph, {"messages": ["Refund A and B."]})
        self.assertEqual([each.value for each in paused["__interrupt__"]], ["approve?"])
        results = results_in(self.invoke(graph, Command(resume=" approved")))
        self.assertEqual(results[0], "paid A approved")
        self.assertIn("paid B", results[1])
        self.assertEqual(sorted(self.effects), ["A approved", "B"])

    def test_a_command_to_the_parent_passes_through_and_frees_no_key(self):
        @self.idem.tool
        def hand_over(order):
            self.pay(order)
            raise ParentCommand(Command(graph=Command.PARENT))

        self.assertRaises(ParentCommand, hand_over, "A")
        self.assertIn("it may have happened", hand_over("A"))
        self.assertEqual(self.effects, ["A"])

    def test_what_is_injected_is_context_except_a_field_of_the_state(self):
        @tool
        @self.idem.tool
        def refund(
            order: str,
            user: Annotated[str, InjectedState("user")],
            state: "Annotated[dict, InjectedState]",
            store: Annotated[BaseStore, InjectedStore()],
            call_id: Annotated[str, InjectedToolCallId],
            runtime: ToolRuntime,
            config: RunnableConfig,
        ) -> str:
            """Refund an order."""
            self.assertEqual([state["user"], runtime.tool_call_id, thread_of(config)], [user, call_id, "task"])
            return self.pay(f"{order} to {user}")

        for user in "ann", "bob":
            results = self.converse(refund, [{"order": "A"}], [{"order": "A"}], user=user)
            self.assertIn("not repeated", results[1])
        self.assertEqual(self.effects, ["A to ann", "A to bob"])


class Async(Plain):
    def bare_refund(self, body):
        async def refund(order: str, note: str, config: RunnableConfig, repeat_of: str | None = None) -> str:
            """Refund an order."""
            await asyncio.sleep(0)
            var_child_runnable_config.set(config)  # for interrupt(): before Python 3.11, LangGraph does not do it
            return body(order)

        return refund

    def invoke(self, graph, state, task="task"):
        return asyncio.run(graph.ainvoke(state, {"configurable": {"thread_id": task}}))
