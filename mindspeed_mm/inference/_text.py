"""Decode tokens into text while they arrive."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

_BROKEN = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 6


class TextStream:
    """The text after a prompt, in whole characters, from the tokenizers library's `DecodeStream`.

    That class has no call for the end of a text, and raises on bytes that are no character.
    """

    def __init__(self, tokenizer: Any, prompt: Sequence[int], skip_special: bool = True) -> None:
        self._tokenizer, self._special = tokenizer, not skip_special
        self._held: list[int] = []  # the tokens whose text is not out yet
        self._start_after(_tail_at_character(tokenizer, prompt, _CONTEXT_TOKENS))
        self.text = ""

    def add(self, tokens: Sequence[int], *, last: bool = False) -> str:
        """Return the text that `tokens` complete. The `last` call holds nothing back."""
        piece = "".join(map(self._step, tokens)) + (self._flush() if last else "")
        self.text += piece
        return piece

    def _step(self, token: int) -> str:
        self._held.append(token)
        try:
            piece = self._next(token)
        except Exception:  # its errors have no class
            return self._flush()
        if piece:
            self._held = []
        return piece or ""

    def _flush(self) -> str:
        text = _decode(self._tokenizer, self._held, self._special)
        self._start_after(self._held)
        return text

    def _start_after(self, context: list[int]) -> None:
        # It would take a context that ends in a broken character for new text.
        while _decode(self._tokenizer, context, self._special).endswith(_BROKEN):
            context = context[:-1]
        self._next = _steps(self._tokenizer, context, self._special)
        self._held = []


def _steps(tokenizer: Any, context: list[int], special: bool) -> Callable[[int], str | None]:
    """Return what gives the text that one more token adds, once that is whole characters."""
    if hasattr(tokenizer, "backend_tokenizer"):
        from tokenizers.decoders import DecodeStream

        stream = DecodeStream(context, skip_special_tokens=not special)
        return partial(stream.step, tokenizer.backend_tokenizer)
    # Any other tokenizer needs only a `decode`, and the library may not be installed.
    shown, held = list(context), list[int]()

    def step(token: int) -> str | None:
        held.append(token)
        old, new = (_decode(tokenizer, tokens, special) for tokens in (shown, shown + held))
        if len(new) <= len(old) or new.endswith(_BROKEN):
            return None
        shown[:], held[:] = held, []
        return new[len(old) :]

    return step


def completes_stop_string(tokenizer: Any, tokens: Sequence[int], stops: Sequence[str]) -> bool:
    """Say whether a stop string ends in the last token. Special tokens count as their text."""
    # A token has at least one byte, and a character at most four.
    tail = _tail_at_character(tokenizer, tokens[:-1], 4 * max(map(len, stops)) + _CONTEXT_TOKENS)
    new = _decode(tokenizer, [*tail, tokens[-1]], special=True)
    old = _decode(tokenizer, tail, special=True).rstrip(_BROKEN)
    return any(stop in new[max(len(old) - len(stop) + 1, 0) :] for stop in stops)


def _tail_at_character(tokenizer: Any, tokens: Sequence[int], count: int) -> list[int]:
    """Return about `count` last tokens, starting where a character does."""
    tails = [list(tokens[-count - more :]) for more in range(4)]
    return next((t for t in tails if not _decode(tokenizer, t[:4]).startswith(_BROKEN)), tails[0])


def _decode(tokenizer: Any, tokens: list[int], special: bool = False) -> str:
    return tokenizer.decode(
        tokens, skip_special_tokens=not special, clean_up_tokenization_spaces=False
    )
