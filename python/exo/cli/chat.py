"""`exo run`'s conversation. The reply goes to standard output, and all else to standard error."""

import json
import re
import sys
from argparse import Namespace
from contextlib import suppress

from rich.console import Console

from exo.cli import CliError
from exo.cli.client import ApiFailure, Client
from exo.state import JsonObject

ROUTE = "/v1/chat/completions"

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Without the characters by which a model or a peer could drive the terminal."""
    return _CONTROLS.sub("", text)


class Chat:
    def __init__(self, client: Client, arguments: Namespace) -> None:
        self._client = client
        self._arguments = arguments
        self._console = Console(stderr=True, markup=False, emoji=False, highlight=False)
        self._opening = (
            [{"role": "system", "content": arguments.system}] if arguments.system else []
        )
        self._messages: list[JsonObject] = list(self._opening)

    def ask(self, prompt: str) -> None:
        """The conversation grows only if the reply is complete."""
        messages = [*self._messages, {"role": "user", "content": prompt}]
        request = {
            "model": self._arguments.model,
            "messages": messages,
            "max_tokens": self._arguments.max_tokens,
            "temperature": self._arguments.temperature,
        }
        if self._arguments.json:
            reply = self._client.call("POST", ROUTE, request, patient=True)
            print(json.dumps(reply))
            text = reply["choices"][0]["message"]["content"]
        else:
            text = self._stream(request)
        self._messages = [*messages, {"role": "assistant", "content": text}]

    def _stream(self, request: JsonObject) -> str:
        pieces: list[str] = []
        finished = False
        with self._console.status("waiting for the model") as waiting:
            chunks = self._client.stream(ROUTE, request | {"stream": True})
            try:
                for chunk in chunks:
                    waiting.stop()
                    (choice,) = chunk["choices"]
                    finished = choice["finish_reason"] is not None
                    if reasoning := choice["delta"].get("reasoning_content"):
                        self._console.out(printable(reasoning), style="dim", end="")
                    if text := choice["delta"].get("content"):
                        pieces.append(text)
                        print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)
            finally:
                if pieces:
                    print()
        if not finished:
            raise CliError("the node stopped before the reply was complete")
        return "".join(pieces)

    def converse(self) -> None:
        # Importing it gives `input` line editing and history.
        with suppress(ImportError):
            import readline  # noqa: F401
        self._console.print(
            "Ctrl-C stops a reply, /clear starts afresh, Ctrl-D quits.", style="dim"
        )
        while True:
            try:
                prompt = input(">>> ").strip()
                if prompt in ("/bye", "/exit", "/quit"):
                    return
                if prompt == "/clear":
                    self._messages = list(self._opening)
                elif prompt:
                    self.ask(prompt)
            except EOFError:
                return print()
            except KeyboardInterrupt:
                print()
            except ApiFailure as failure:
                self._console.print(printable(str(failure)), style="red")
