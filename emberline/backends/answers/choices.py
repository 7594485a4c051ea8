"""One choice's deltas: the echo, and then each token's text and scores."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from emberline.backends.builtin.prompts import Prompt
from emberline.engine.loop import Token
from emberline.engine.sequence import Draw, Sequence
from emberline.protocol.deltas import Delta, Scored
from emberline.protocol.generation import GenerationRequest
from emberline.text.output import ChoiceText
from emberline.text.vocabulary import Vocabulary

_LOWEST_LOGPROB = -9999.0


class Choice:
    """`first` is the first sequence of the same prompt, which holds the prompt's scores."""

    def __init__(
        self, index: int, request: GenerationRequest, prompt: Prompt, first: Sequence, vocabulary: Vocabulary
    ) -> None:
        self._index = index
        self._request = request
        self._prompt = prompt
        self._first = first
        self._vocabulary = vocabulary
        decode = partial(vocabulary.decode, shown=prompt.markers)
        self.text = ChoiceText(index, decode, prompt.tokens, prompt.stops, prompt.markup)
        self.tokens = 0

    def deltas(self, token: Token) -> Iterator[Delta]:
        if self._request.echo and not self.tokens:
            yield self._echo()
        if self._request.token_limit == 0:
            yield Delta(self._index, finish_reason="length")
            return
        self.tokens += 1
        delta = self.text.push(token.draw.token, token.finish_reason)
        delta.logprob = token.draw.logprob
        if self._request.ranks is not None:
            delta.scores = [self._scored(token.draw, is_end=token.finish_reason == "stop")]
        yield delta

    def _echo(self) -> Delta:
        tokens, text = self._prompt.tokens, self._prompt.echo
        echo = Delta(self._index, self._vocabulary.decode(tokens, set(tokens)) if text is None else text)
        if (draws := self._first.prompt_scores) is not None:
            scores = [Scored(*self._vocabulary.spell(tokens[0]), None), *map(self._scored, draws)]
            echo.scores = list(_aligned(scores, echo.text.encode()))
        return echo

    def _scored(self, draw: Draw, is_end: bool = False) -> Scored:
        top = tuple(self._scored(Draw(*rank)) for rank in draw.top)
        return Scored(*self._vocabulary.spell(draw.token), max(draw.logprob, _LOWEST_LOGPROB), top, is_end)


def _aligned(scores: list[Scored], text: bytes) -> Iterator[Scored]:
    """Offsets count bytes of the text, which holds no BOS or first space that the tokenizer put in."""
    spelled = b"".join(score.utf8 for score in scores)
    surplus = len(spelled) - len(text) if spelled.endswith(text) else 0
    for score in scores:
        yield replace(score, utf8=score.utf8[surplus:]) if surplus > 0 else score
        surplus -= len(score.utf8)
