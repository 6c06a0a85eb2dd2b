"""`exo run`'s conversation. The reply goes to standard output, and all else to standard error."""

import json
import re
import sys
from argparse import Namespace
from contextlib import suppress

from rich.console import Console

from exo.cli.client import ApiFailure, Client
from exo.cli.error import CliError
from exo.cli.terminal import printable
from exo.state import JsonObject

ROUTE = "/v1/chat/completions"
FENCE = '"""'
HELP = f"""Ctrl-C        stops a reply
{FENCE}           begins and ends a message of several lines
/clear        forgets the conversation so far
/bye, Ctrl-D  quits"""

_COMMAND = re.compile(r"/[a-z?]*")


def _read() -> str:
    """One message, which is one line unless it is fenced."""
    lines = [input(">>> ")]
    if lines[0].lstrip().startswith(FENCE):
        lines[0] = lines[0].lstrip().removeprefix(FENCE)
        while not lines[-1].rstrip().endswith(FENCE):
            lines.append(input("... "))
        lines[-1] = lines[-1].rstrip().removesuffix(FENCE)
    return "\n".join(lines).strip()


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
        reason = None
        with self._console.status("waiting for the model") as waiting:
            chunks = self._client.stream(ROUTE, request | {"stream": True})
            try:
                for chunk in chunks:
                    waiting.stop()
                    (choice,) = chunk["choices"]
                    reason = choice["finish_reason"]
                    if reasoning := choice["delta"].get("reasoning_content"):
                        self._console.out(printable(reasoning), style="dim", end="")
                    if text := choice["delta"].get("content"):
                        pieces.append(text)
                        print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)
            finally:
                if pieces:
                    print()
        if reason is None:
            raise CliError("the node stopped before the reply was complete")
        if reason == "length" and self._console.is_terminal:
            self._console.print("(cut short by --max-tokens, or by the context)", style="dim")
        return "".join(pieces)

    def converse(self) -> None:
        # Importing it gives `input` line editing and history.
        with suppress(ImportError):
            import readline

            # Python turns this off, which would send each line of a paste as a message.
            if "libedit" not in (readline.__doc__ or ""):
                readline.parse_and_bind("set enable-bracketed-paste on")
        self._console.print("Type a message. /help lists the keys, and Ctrl-D quits.", style="dim")
        while True:
            try:
                prompt = _read()
                if prompt in ("/bye", "/exit", "/quit"):
                    return
                if prompt == "/clear":
                    self._messages = list(self._opening)
                    self._console.print("The conversation is forgotten.", style="dim")
                elif _COMMAND.fullmatch(prompt):
                    self._console.print(HELP, style="dim")
                elif prompt:
                    self.ask(prompt)
            except EOFError:
                return print()
            except KeyboardInterrupt:
                print()
            except ApiFailure as failure:
                is_full = failure.code == "context_length_exceeded"
                advice = "; /clear starts afresh" if is_full else ""
                self._console.print(printable(f"{failure}{advice}"), style="red")
