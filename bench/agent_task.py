#!/usr/bin/env python3
# mypy: disable-error-code="import-not-found"
"""Lets a running server's model drive a Pydantic AI agent through a small task, in each dialect of the API.

The task is to read a file and write a fact from it to another. The files are only in memory.
It needs `pip install 'pydantic-ai-slim[openai,anthropic]'`, and exits with 1 if a task is not done.
"""

import argparse
import asyncio
import os
import time
from collections.abc import AsyncIterable
from typing import Any

from pydantic_ai import Agent, AgentRunError, UsageLimits
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

TASK = (
    "Read the file order.txt. When you have its text, write the name of the city in it to the file city.txt."
)
CITY = "Trondheim"
SETTINGS = {
    "temperature": 0,
    "max_tokens": 2000,
    "parallel_tool_calls": False,
    # The library sends no temperature to later versions of Anthropic's API.
    "extra_headers": {"anthropic-version": "2023-06-01"},
}


def models(address: str) -> dict[str, Any]:
    key = os.environ.get("INSPAN_API_KEY", "none")
    provider = OpenAIProvider(base_url=address + "/v1", api_key=key)
    return {
        "chat": OpenAIChatModel("any", provider=provider),
        "responses": OpenAIResponsesModel("any", provider=provider),
        "messages": AnthropicModel("any", provider=AnthropicProvider(base_url=address, api_key=key)),
    }


async def drain(_context: object, events: AsyncIterable[object]) -> None:
    async for _event in events:
        pass


async def run_task(model: Any, streams: bool) -> tuple[bool, str]:
    """Returns whether it was done, and an account of the run."""
    files = {"order.txt": f"Send 3 kettles to Ingrid Dahl in {CITY}."}
    calls: list[str] = []

    def read_file(path: str) -> str:
        """Returns the text of a file."""
        calls.append(f"read_file({path!r})")
        return files.get(path, "There is no such file.")

    def write_file(path: str, text: str) -> str:
        """Writes text to a file."""
        calls.append(f"write_file({path!r}, {text!r})")
        files[path] = text
        return "Written."

    agent = Agent(model, tools=[read_file, write_file], model_settings=SETTINGS)
    handler = drain if streams else None
    try:
        result = await agent.run(
            TASK, event_stream_handler=handler, usage_limits=UsageLimits(request_limit=6)
        )
    except AgentRunError as error:
        return False, f"{', '.join(calls)}: {error}"
    return CITY in files.get("city.txt", ""), f"{', '.join(calls)}: {result.output!r}"


async def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address", help="such as http://127.0.0.1:8080")
    failures = 0
    for dialect, model in models(parser.parse_args().address.rstrip("/")).items():
        for streams in (False, True):
            start = time.monotonic()
            is_done, account = await run_task(model, streams)
            failures += not is_done
            how = f"{dialect}, {'streamed' if streams else 'whole'}"
            print(
                f"{how}: {'done' if is_done else 'FAILED'} in {time.monotonic() - start:.0f} s. {account}",
                flush=True,
            )
    return int(failures > 0)


if __name__ == "__main__":
    raise SystemExit(asyncio.run(main()))
