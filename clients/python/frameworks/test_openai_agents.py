"""Guarded tools in OpenAI's Agents SDK. It runs in the environment of environment-agents.yml."""

import asyncio
import json
import unittest
import uuid

from agents import Agent, Model, ModelResponse, RunConfig, Runner, Usage, function_tool, set_tracing_disabled
from agents.tool_context import ToolContext
from mcp.shared.exceptions import UrlElicitationRequiredError
from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage, ResponseOutputText
from scenarios import FIRST, INTENT, REWORDED, Scenarios, next_calls

set_tracing_disabled(True)


class ScriptedModel(Model):
    def __init__(self, turns):
        self.turns, self.results = list(turns), []

    async def get_response(self, system_instructions, input, *args, **kwargs):
        self.results = [item["output"] for item in input if item.get("type") == "function_call_output"]
        output = [
            ResponseFunctionToolCall(
                type="function_call", call_id=uuid.uuid4().hex, name="refund", arguments=json.dumps(arguments)
            )
            for arguments in next_calls(self.turns, self.results)
        ]
        text = ResponseOutputText(type="output_text", text="Done.", annotations=[])
        done = ResponseOutputMessage(type="message", id="m", role="assistant", status="completed", content=[text])
        return ModelResponse(output=output or [done], usage=Usage(), response_id=None)

    def stream_response(self, *args, **kwargs):
        raise NotImplementedError("the tests do not stream")


def task_of(context):
    return context.run_config.group_id


class Plain(Scenarios, unittest.TestCase):
    def bare_refund(self, body):
        def refund(context: ToolContext[None], order: str, note: str, repeat_of: str | None = None) -> str:
            """Refund an order.

            Args:
                order: The order's number.
            """
            return body(order)

        return refund

    def refund_tool(self, body, **action):
        return function_tool(self.idem.tool(scope=task_of, **action)(self.bare_refund(body)))

    def converse(self, refund, *turns, task="task"):
        model = ScriptedModel(turns)
        config = RunConfig(group_id=task, tracing_disabled=True)
        asyncio.run(Runner.run(Agent("clerk", model=model, tools=[refund]), "Refund A.", run_config=config))
        return model.results

    def test_the_schema_is_the_bare_functions(self):
        guarded, bare = self.refund_tool(self.pay), function_tool(self.bare_refund(self.pay))
        for part in "name", "description", "params_json_schema":
            self.assertEqual(getattr(guarded, part), getattr(bare, part))
        self.assertEqual(list(guarded.params_json_schema["properties"]), ["order", "note", "repeat_of"])

    def test_mcps_request_for_input_frees_the_key(self):
        requests = [UrlElicitationRequiredError([])]

        def pay_if_signed_in(order):
            if requests:
                raise requests.pop()
            return self.pay(order)

        self.assertEqual(self.converse(self.refund_tool(pay_if_signed_in), [FIRST], [FIRST])[1], "paid A")


class Async(Plain):
    def bare_refund(self, body):
        async def refund(context: ToolContext[None], order: str, note: str, repeat_of: str | None = None) -> str:
            """Refund an order."""
            await asyncio.sleep(0)
            return body(order)

        return refund

    def test_the_sdks_own_timeout_and_a_reworded_retry(self):
        release = asyncio.Event()

        @self.idem.tool(**INTENT)
        async def refund(order: str, note: str) -> str:
            await release.wait()
            return self.pay(order)

        def retry(results):
            timed.timeout_seconds = None
            release.set()
            return [REWORDED]

        timed = function_tool(refund, timeout=0.5)
        results = self.converse(timed, [FIRST], retry)
        self.assertIn("timed out", results[0])
        self.assertIn("paid A", results[1])
        self.assertEqual(self.effects, ["A"])
