"""`exo run`'s conversation. The reply goes to standard output, and all else to standard error."""

import json
import os
import re
import shlex
import sys
import time
from argparse import Namespace
from contextlib import suppress

from rich.console import Console

from exo.cli.client import ApiFailure, Client
from exo.cli.error import CliError
from exo.cli.pictures import UnreadablePicture, read_pictures
from exo.cli.terminal import printable
from exo.state import JsonObject

ROUTE = "/v1/chat/completions"
FENCE = '"""'
HELP = f"""Ctrl-C        stops a reply
{FENCE}           begins and ends a message of several lines
/image FILE   adds a picture to the next message
/clear        forgets the conversation so far
/bye, Ctrl-D  quits
Settings are flags of `exo run`, and `exo set` keeps them."""

#: Any one word, or a command of Ollama's, which a model would pretend to obey.
_COMMAND = re.compile(r"/[a-z?]*|/(set|show|load|save|help|\?) .*")


class CutShort(CliError):
    pass


def _read() -> str:
    """One message, which is one line unless it is fenced."""
    lines = [input(">>> ")]
    if lines[0].lstrip().startswith(FENCE):
        lines[0] = lines[0].lstrip().removeprefix(FENCE)
        while not lines[-1].rstrip().endswith(FENCE):
            lines.append(input("... "))
        lines[-1] = lines[-1].rstrip().removesuffix(FENCE)
    return "\n".join(lines).strip()


def _paths(line: str) -> list[str]:
    """One path as it is, or several as a terminal writes them when files are dropped on it."""
    if os.path.exists(whole := os.path.expanduser(line)):
        return [whole]
    try:
        return [os.path.expanduser(word) for word in shlex.split(line)]
    except ValueError:
        return [whole]


def _message(prompt: str, pictures: list[str]) -> JsonObject:
    parts: list[JsonObject] = [{"type": "image_url", "image_url": {"url": it}} for it in pictures]
    content = [*parts, {"type": "text", "text": prompt}] if parts else prompt
    return {"role": "user", "content": content}


def _speed(stats: JsonObject) -> str:
    prompt = f"prompt {stats['prompt_tokens']} tokens at {stats['prompt_tps']:.1f} tokens/s"
    reply = f"reply {stats['generation_tokens']} tokens at {stats['generation_tps']:.1f} tokens/s"
    cache = "" if stats["prefix_cache_hit"] == "none" else " (with the prefix cache)"
    return f"{prompt}{cache}, {reply}"


class Chat:
    def __init__(self, client: Client, arguments: Namespace, pictures: list[str]) -> None:
        #: For the next message.
        self._pictures = pictures
        self._client = client
        self._arguments = arguments
        self._console = Console(stderr=True, markup=False, emoji=False, highlight=False)
        self._opening = (
            [{"role": "system", "content": arguments.system}] if arguments.system else []
        )
        self._messages: list[JsonObject] = list(self._opening)

    def ask(self, prompt: str) -> None:
        """The conversation grows only if the reply is complete."""
        messages = [*self._messages, _message(prompt, self._pictures)]
        request = {
            "model": self._arguments.model,
            "messages": messages,
            "max_tokens": self._arguments.max_tokens,
            "temperature": self._arguments.temperature,
            "response_format": self._arguments.format,
        }
        began = time.perf_counter()
        if self._arguments.json:
            reply = self._client.call("POST", ROUTE, request, patient=True)
            print(json.dumps(reply))
            self._check_ending(reply["choices"][0]["finish_reason"])
            text = reply["choices"][0]["message"]["content"]
            counts = "prompt {prompt_tokens} tokens, reply {completion_tokens} tokens"
            speed = counts.format_map(reply["usage"])
        else:
            text, speed = self._stream(request)
        if self._arguments.stats:
            self._console.out(f"{speed}, {time.perf_counter() - began:.2f} s in all", style="dim")
        self._pictures = []
        self._messages = [*messages, {"role": "assistant", "content": text}]

    def _stream(self, request: JsonObject) -> tuple[str, str]:
        """Returns the reply, and its speed."""
        pieces: list[str] = []
        reason, speed = None, ""
        with self._console.status("waiting for the model") as waiting:
            chunks = self._client.stream(
                ROUTE, request | {"stream": True}, comment="generation_stats"
            )
            try:
                for chunk in chunks:
                    waiting.stop()
                    if "choices" not in chunk:
                        speed = _speed(chunk)
                        continue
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
        self._check_ending(reason)
        return "".join(pieces), speed

    def _check_ending(self, reason: str) -> None:
        cut = "cut short by --max-tokens, or by the context"
        # A script would take part of a JSON value for the whole.
        if reason == "length" and self._arguments.format:
            raise CutShort(f"the JSON was {cut}")
        if reason == "length" and self._console.is_terminal:
            self._console.print(f"({cut})", style="dim")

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
                    self._messages, self._pictures = list(self._opening), []
                    self._console.print("The conversation is forgotten.", style="dim")
                elif prompt.startswith("/image "):
                    self._pictures += read_pictures(_paths(prompt.removeprefix("/image ").strip()))
                    self._console.print("It goes with the next message.", style="dim")
                elif _COMMAND.fullmatch(prompt):
                    self._console.print(HELP, style="dim")
                elif prompt:
                    self.ask(prompt)
            except EOFError:
                return print()
            except KeyboardInterrupt:
                print()
            except (UnreadablePicture, CutShort) as failure:
                self._console.print(printable(str(failure)), style="red")
            except ApiFailure as failure:
                is_full = failure.code == "context_length_exceeded"
                advice = "; /clear starts afresh" if is_full else ""
                self._console.print(printable(f"{failure}{advice}"), style="red")
                if self._pictures:
                    # Or one that the model refuses would fail every later message.
                    self._pictures = []
                    self._console.print("Its pictures are dropped; /image adds one.", style="dim")
