"""The infer stage: streamed text from a checkpoint."""

import itertools
import statistics
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import torch

from tenfold.backends.decoding.sampling import Sampling
from tenfold.backends.interface import Backend, Decoder
from tenfold.console import say
from tenfold.errors import UserError, require, require_positive
from tenfold.pipeline.checkpoint import Checkpoint
from tenfold.pipeline.encoding import detect_encoding, undecodable
from tenfold.pipeline.generation import generate

MAX_PROMPT_BYTES = 1_000_000


@dataclass(frozen=True)
class InferConfig:
    prompt: str | None = None  # with neither this nor a file: standard input, or a chat on a terminal
    prompt_file: str | None = None
    context_file: str | None = None  # the passage that a question is about
    template: bool = True  # frame the prompt as in fine-tuning, where the checkpoint has been fine-tuned
    max_new_tokens: int = 128
    stop_at_end: bool = True  # benchmarks turn it off, so that every backend writes as many tokens
    temperature: float | None = None  # 0 is greedy; unset: 0 for answering, 0.8 for continuing text
    top_k: int = 0
    top_p: float = 1.0
    special_tokens: bool = False  # read their spellings in the prompt as the tokens, to give a model its chat format

    def __post_init__(self) -> None:
        require_positive("infer.", self, "max_new_tokens")
        require(self.prompt is None or self.prompt_file is None, "Set infer.prompt or infer.prompt_file, not both.")
        self.sampling(answering=False)

    def sampling(self, answering: bool) -> Sampling:
        default = 0.0 if answering else 0.8
        return Sampling(default if self.temperature is None else self.temperature, self.top_k, self.top_p)


@dataclass(frozen=True)
class Reply:
    text: str
    prompt_tokens: int
    token_seconds: list[float]  # the first includes the prefill


def read_text(key: str, name: str) -> str:
    """A file's text, or standard input's for `-`, without the line break that an editor or `echo` adds."""
    path = Path("standard input" if name == "-" else name).expanduser()
    if name == "-":
        content = sys.stdin.buffer.read(MAX_PROMPT_BYTES + 1) if sys.stdin else b""
    else:
        require(path.exists() and not path.is_dir(), f"{key}={name} is not a file. Give the path of a text file.")
        with path.open("rb") as file:
            content = file.read(MAX_PROMPT_BYTES + 1)
    require(len(content) <= MAX_PROMPT_BYTES, f"The prompt is too long: {path} is over 1 MB. Shorten it.")
    encoding = detect_encoding(content, path)
    try:
        return content.decode(encoding).lstrip("\ufeff").replace("\r\n", "\n").removesuffix("\n")
    except UnicodeDecodeError as error:
        raise undecodable(path, encoding, f"near byte {error.start:,}") from None


def given_prompt(config: InferConfig) -> str | None:
    """None means a terminal to chat on."""
    if config.prompt is not None:
        return config.prompt.encode(errors="replace").decode()
    if config.prompt_file is None and sys.stdin and sys.stdin.isatty():
        return None
    return read_text("infer.prompt_file", config.prompt_file or "-")


class Responder:
    """Holds a checkpoint ready to reply. The decoder is built at the first reply, once its prompt is known to fit."""

    def __init__(self, backend: Backend, checkpoint: Checkpoint, config: InferConfig, seed: int = 0) -> None:
        backend.check("decode")
        self.backend, self.checkpoint, self.config = backend, checkpoint, config
        self.tokenizer, self.weights = checkpoint.tokenizer(), checkpoint.weights()
        self.template = checkpoint.lineage.template if config.template else None
        self.passage = read_text("infer.context_file", config.context_file).strip() if config.context_file else ""
        self.generator = torch.Generator().manual_seed(seed)
        self.decoder: Decoder | None = None
        self.startup_seconds = 0.0

    def encode(self, prompt: str) -> list[int]:
        require(
            bool(prompt.strip()),
            "The prompt is empty. Set infer.prompt or infer.prompt_file, pipe text in, or run on a terminal to chat.",
        )
        if self.template:
            text = self.template.prompt(prompt.strip(), self.passage)
        else:
            text = f"{self.passage}\n\n{prompt}" if self.passage else prompt
        encode = self.tokenizer.encode_with_special_tokens if self.config.special_tokens else self.tokenizer.encode
        tokens, context = encode(text), self.checkpoint.model.context
        require(
            len(tokens) <= context,
            f"The prompt is too long: {len(tokens):,} tokens, where the model's context is {context:,}. Shorten it.",
        )
        return tokens

    def _ready_decoder(self) -> Decoder:
        if self.decoder is None:
            started = time.perf_counter()
            self.decoder = self.backend.decoder(self.checkpoint.model, self.weights)
            self.startup_seconds = time.perf_counter() - started
        return self.decoder

    def reply(self, prompt: str, out: TextIO) -> Reply:
        tokens, config = self.encode(prompt), self.config
        decoder, sampling = self._ready_decoder(), config.sampling(answering=self.template is not None)
        count = min(config.max_new_tokens, self.checkpoint.model.context + 1 - len(tokens))
        times = [time.perf_counter()]

        def timed() -> Iterator[int]:
            for token in generate(decoder, self.tokenizer, tokens, count, sampling, self.generator, config.stop_at_end):
                times.append(time.perf_counter())
                yield token

        text, is_first = "", True
        for piece in self.tokenizer.stream(timed(), after=tokens):
            if self.template and is_first and piece:  # an answer keeps its indentation
                piece, is_first = piece.removeprefix(self.template.answer_prefix), False
            text += piece
            print(piece, end="", file=out, flush=True)
        print(file=out, flush=True)
        if len(times) - 1 == count < config.max_new_tokens:
            say(f"Stopped after {count} tokens: the model's context is full.")
        return Reply(text, len(tokens), [later - earlier for earlier, later in itertools.pairwise(times)])

    def warm_first_token_seconds(self, prompt: str) -> float:
        """A process's first prefill also loads kernels. This repeats it, up to three times within a second."""
        tokens, decoder, seconds = self.encode(prompt), self._ready_decoder(), list[float]()
        while len(seconds) < 3 and sum(seconds) < 1:
            started = time.perf_counter()
            list(generate(decoder, self.tokenizer, tokens, 1, Sampling(), stop_at_end=False))
            seconds.append(time.perf_counter() - started)
        return statistics.median(seconds)

    def chat(self, out: TextIO) -> list[Reply]:
        say("Each line is a new prompt. Ctrl-C stops a reply, and Ctrl-D leaves.")
        replies: list[Reply] = []
        while True:
            try:
                print("> ", end="", file=sys.stderr, flush=True)
                line = sys.stdin.buffer.readline().decode(sys.stdin.encoding, "replace")
            except KeyboardInterrupt:
                line = ""
            if not line:
                say("")
                return replies
            try:
                if line.strip():
                    replies.append(self.reply(line.rstrip("\r\n"), out))
            except UserError as error:
                say(str(error))
            except KeyboardInterrupt:
                say("")
