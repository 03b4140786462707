"""Options and operands, read the way getopt reads them."""

from __future__ import annotations

from jail.risk.scan import EMPTY, Value


class Arguments:
    """`valued` names the options that take a value. With `ordered`, an operand ends the options."""

    def __init__(
        self, words: list[Value], valued: str = "", *, ordered: bool = False, last: str = ""
    ) -> None:
        self.options: list[tuple[str, Value]] = []
        self.operands: list[Value] = []
        self._valued = valued.split()
        self._rest = words[::-1]
        while self._rest:
            word = self._rest.pop()
            if word.text == "--":
                break
            if word.text.startswith("--"):
                self._long(word)
            elif word.text.startswith("-") and word.text != "-":
                self._short(word)
            else:
                self.operands.append(word)
                if ordered:
                    break
            if self.options and self.options[-1][0] in last.split():
                break
        self.operands += reversed(self._rest)

    def _next(self) -> Value:
        return self._rest.pop() if self._rest else EMPTY

    def _long(self, word: Value) -> None:
        name, equals, attached = word.text.partition("=")
        takes_next = name in self._valued and not equals
        self.options.append((name, self._next() if takes_next else word.with_text(attached)))

    def _short(self, word: Value) -> None:
        # No real cluster has more letters than the alphabet has in both cases.
        for end, letter in enumerate(word.text[1:53], 2):
            if "-" + letter in self._valued:
                attached = word.text[end:]
                value = word.with_text(attached) if attached else self._next()
                self.options.append(("-" + letter, value))
                return
            self.options.append(("-" + letter, EMPTY))

    def values(self, names: str) -> list[Value]:
        wanted = names.split()
        return [value for name, value in self.options if name in wanted]

    def has(self, names: str) -> bool:
        return bool(self.values(names))
