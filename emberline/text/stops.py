"""Stop strings, found across the seams between tokens."""

from collections.abc import Iterable


class StopFilter:
    """Passes text on, but holds back any tail that might yet grow into a stop string."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._held = ""
        self.stopped = False

    def push(self, piece: str) -> str:
        text = self._held + piece
        if matches := [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]:
            # The stop that ends first wins, so that the cut does not depend on how tokens split the text.
            _, start = min(matches)
            self.stopped, self._held = True, ""
            return text[:start]
        safe = next((at for at in range(len(text)) if self._might_stop(text[at:])), len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _might_stop(self, tail: str) -> bool:
        return any(stop.startswith(tail) for stop in self._stops)
