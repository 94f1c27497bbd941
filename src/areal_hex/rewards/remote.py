"""A grader behind a URL: it is posted `prompt`, `response` and `label`, and answers in JSON."""

import asyncio
import functools
import json
import os
import random
import time
from typing import Any

import aiohttp

from areal_hex.rewards.calls import Code
from areal_hex.spec.errors import InputError

PAUSES = (0.25, 0.5, 1, 2, 4, 8)
MAX_REPLY_BYTES = 10_000_000


class RemoteError(Exception):
    pass


class Remote:
    def __init__(self, code: Code, seconds: float) -> None:
        self._code, self._seconds = code, seconds
        self._token = os.environ.get(code.token_variable or "", "").strip()
        if code.token_variable and not self._token:
            raise InputError(f"{code.use} needs a token, but ${code.token_variable} is not set")

    @functools.cached_property
    def _session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {self._token}"} if self._token else {},
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(sock_connect=self._seconds / 4),
        )

    async def as_slime(self, args: Any, sample: Any) -> Any:
        return await self.post(sample.prompt, sample.response, sample.label)

    async def as_ours(self, prompt: Any, response: str, answer: Any, row: dict[str, Any]) -> Any:
        return await self.post(prompt, response, row.get("label", answer))

    async def post(self, prompt: Any, response: str, label: Any) -> Any:
        payload = {"prompt": prompt, "response": response, "label": label} | self._code.args
        deadline = time.monotonic() + self._seconds
        for pause in (*PAUSES, self._seconds):
            try:
                async with self._session.post(
                    self._code.use, json=payload, allow_redirects=False
                ) as reply:
                    body = bytearray()
                    while len(body) <= MAX_REPLY_BYTES and (more := await reply.content.readany()):
                        body += more
                problem = f"answered {reply.status}: {body.decode(errors='replace')}"
                if 200 <= reply.status < 300:
                    return json.loads(body)
                if reply.status < 500 and reply.status not in (408, 429):
                    break
                if (asked := reply.headers.get("Retry-After", "")).isdecimal():
                    pause = max(pause, int(asked))
            except aiohttp.ClientError as error:
                problem = f"cannot be reached: {error}"
            except ValueError:
                problem = f"did not answer in JSON: {body.decode(errors='replace')}"
                break
            pause *= random.uniform(1, 1.25)
            if time.monotonic() + pause >= deadline:
                break
            await asyncio.sleep(pause)
        problem = problem.replace(self._token, "<token>") if self._token else problem
        raise RemoteError(f"{self._code.use} {problem:.200}")
