"""From tokens to text, while they arrive."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

_BROKEN = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 6


class TextStream:
    """Decodes the tokens after a prompt piece by piece, and never splits a character.

    A token's text depends on its neighbours: a character may span tokens, and some tokenizers drop
    the first token's space. So a piece is what new tokens add to the text of the last piece's.
    """

    def __init__(self, tokenizer: Any, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._window = _whole_tail(tokenizer, prompt, _CONTEXT_TOKENS)
        self._shown = len(self._window)  # the tokens of the window whose text is out
        self.text = ""

    def add(self, tokens: Sequence[int], *, last: bool = False) -> str:
        """Return the text that `tokens` complete. The `last` call holds nothing back."""
        self._window += tokens
        old = _decode(self._tokenizer, self._window[: self._shown])
        new = _decode(self._tokenizer, self._window)
        if len(new) <= len(old) or (new.endswith(_BROKEN) and not last):
            return ""
        self._window = self._window[self._shown :]
        self._shown = len(self._window)
        self.text += new[len(old) :]
        return new[len(old) :]


def completes_stop_string(tokenizer: Any, tokens: Sequence[int], stops: Sequence[str]) -> bool:
    """Say whether a stop string ends in the last token. Special tokens count as their text."""
    # A token has at least one byte, and a character at most four.
    tail = _whole_tail(tokenizer, tokens[:-1], 4 * max(map(len, stops)) + _CONTEXT_TOKENS)
    new = _decode(tokenizer, [*tail, tokens[-1]], special=True)
    old = _decode(tokenizer, tail, special=True).rstrip(_BROKEN)
    return any(stop in new[max(len(old) - len(stop) + 1, 0) :] for stop in stops)


def _whole_tail(tokenizer: Any, tokens: Sequence[int], count: int) -> list[int]:
    """Return about `count` last tokens, starting where a character does."""
    tails = [list(tokens[-count - more :]) for more in range(4)]
    return next((t for t in tails if not _decode(tokenizer, t[:4]).startswith(_BROKEN)), tails[0])


def _decode(tokenizer: Any, tokens: list[int], special: bool = False) -> str:
    return tokenizer.decode(
        tokens, skip_special_tokens=not special, clean_up_tokenization_spaces=False
    )
