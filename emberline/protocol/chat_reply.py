"""Events as a chat completion."""

from collections import Counter
from collections.abc import Iterator

from emberline.protocol.chat import ChatRequest
from emberline.protocol.choices_reply import ChoicesReply
from emberline.protocol.deltas import Call, Delta, Events, Scored
from emberline.protocol.reply import Json


class ChatReply(ChoicesReply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, request: ChatRequest, events: Events, role: str = "assistant") -> None:
        super().__init__(request, events)
        self._request = request
        self._role = role
        self._calls_sent: Counter[int] = Counter()

    def _opening(self) -> list[Json]:
        return [_fragment(index, {"role": self._role, "content": ""}) for index in range(self._request.n)]

    def _fragments(self, delta: Delta) -> Iterator[Json]:
        said = self._said(delta)
        for call in said.get("tool_calls", []):
            call["index"] = self._calls_sent[delta.choice]
            self._calls_sent[delta.choice] += 1
        logprobs = self._logprobs(delta)
        if said or (logprobs and logprobs["content"]):
            yield _fragment(delta.choice, said) | {"logprobs": logprobs}
        if delta.finish_reason:
            yield _fragment(delta.choice, {}) | {"finish_reason": self._finish_reason(delta)}

    def _choice(self, whole: Delta) -> Json:
        blank = {"role": self._role, "content": None if whole.calls else "", "refusal": None}
        return {
            "index": whole.choice,
            "message": blank | self._said(whole),
            "logprobs": self._logprobs(whole),
            "finish_reason": self._finish_reason(whole),
        }

    def _said(self, delta: Delta) -> Json:
        said: Json = {"content": delta.text, "reasoning_content": delta.reasoning}
        if self._request.functions:
            said["function_call"] = next(map(_function, delta.calls), None)
        else:
            said["tool_calls"] = [
                {"id": call.id, "type": "function", "function": _function(call)} for call in delta.calls
            ]
        return {name: value for name, value in said.items() if value}

    def _finish_reason(self, delta: Delta) -> str | None:
        is_old_call = self._request.functions and delta.finish_reason == "tool_calls"
        return "function_call" if is_old_call else delta.finish_reason

    def _logprobs(self, delta: Delta) -> Json | None:
        if not self._request.logprobs:
            return None
        scores = [score for score in delta.scores if not score.is_end]
        content = [_entry(score) | {"top_logprobs": list(map(_entry, score.top))} for score in scores]
        return {"content": content, "refusal": None}


def _fragment(index: int, delta: Json) -> Json:
    return {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}


def _function(call: Call) -> Json:
    return {"name": call.name, "arguments": call.arguments}


def _entry(score: Scored) -> Json:
    return {"token": score.text, "logprob": score.logprob, "bytes": list(score.utf8)}
