"""How a program's streams are translated in the text mode of `subprocess`."""

from __future__ import annotations

import io


class TextMode:
    def __init__(self, encoding: str | None, errors: str | None) -> None:
        self.encoding = (
            encoding or io.TextIOWrapper(io.BytesIO(), io.text_encoding(None, 4)).encoding
        )
        self.errors = errors or "strict"
        "".encode(self.encoding)  # an unknown encoding must fail before anything runs

    def encode(self, text: str) -> bytes:
        return text.encode(self.encoding, self.errors)

    def decode(self, data: bytes, *, was_cut: bool = False) -> str:
        """Output that a limit cut short may end in the middle of a character."""
        errors = "replace" if was_cut and self.errors == "strict" else self.errors
        return data.decode(self.encoding, errors).replace("\r\n", "\n").replace("\r", "\n")
