"""Lets a program draw on the user's terminal, and do nothing else with it. No I/O.

Escape sequences are parsed as ECMA-48 gives them, with xterm's meanings, and only those listed here
pass. A sequence is passed whole and in its 7-bit form, or not at all, so the terminal's own parser
is never left inside one.
"""

from __future__ import annotations

import codecs
import sys

ESC, BEL = "\x1b", "\x07"
MAX_SEQUENCE = 8192  # characters; a hyperlink is the longest that passes

# Of the other controls, ENQ makes a terminal type, and CAN starts a ZMODEM transfer.
_PLAIN_CONTROLS = "\0\a\b\t\n\v\f\r\x0e\x0f"
_C1 = {base + code: chr(code - 0x40) for code in range(0x80, 0xA0) for base in (0, 0xDC00)}
_OPENS_STRING = "]PX^_k"  # OSC, DCS, SOS, PM, APC, and the title of screen and tmux
# A C1 control, encoded or as a bare byte, becomes its 7-bit form if it opens or ends a sequence.
_NORMAL: dict[int, str | None] = {
    code: None for code in range(0x20) if chr(code) not in _PLAIN_CONTROLS + ESC
} | {code: ESC + final if final in "[\\]PX^_" else "?" for code, final in _C1.items()}
_ORDINARY_BYTES = bytes(code for code in range(0x80) if code not in _NORMAL and code != 0x1B)

# Save and restore the cursor, keypad modes, index, tab stop, reset; then line sizes and fonts.
_ESCAPES = {*"78=>DEHMc", "#3", "#4", "#5", "#6", "#8", "%G"}
_ESCAPES |= {selector + font for selector in "()" for font in "0AB"}
# Moving, erasing, scrolling, tabs and colours; then sideways scrolling, cursor shape, soft reset.
_DRAWING = {*"@ABCDEFGHIJKLMPSTXZ`abdefgmrsu", " @", " A", " q", "!p"}
# Cursor position, status, device attributes and size. The program cannot choose the answers' text.
_QUESTIONS = {"5n", "6n", "?6n", "c", "0c", ">c", ">0c", "14t", "16t", "18t"}
_MOUSE_AND_FOCUS = {9, 1000, 1002, 1003, 1004, 1005, 1006, 1007, 1015, 1016}
# Private modes that are put back at the end, with their usual state.
_RESTORED = dict.fromkeys((*_MOUSE_AND_FOCUS, 5, 6, 69, 2026), "l") | {7: "h", 25: "h"}
_MODES = {*_RESTORED, 1, 4, 12, 45, 47, 66, 1034, 1047, 1048, 1049, 2004, 2027}
_LINK_SCHEMES = ("http://", "https://", "file://", "ftp://", "mailto:")
_END_LINK = "\x1b]8;;\x1b\\"


class EscapeFilter:
    """`may_ask` says that the program reads the terminal, and so will get the answers itself."""

    def __init__(self, *, may_ask: bool = False, encoding: str | None = None) -> None:
        self._may_ask = may_ask
        self._encoding = encoding or sys.getfilesystemencoding()
        self._decoder = codecs.getincrementaldecoder(self._encoding)("surrogateescape")
        self._held = ""  # the start of a sequence, from its ESC
        self._undo: dict[object, str] = {}

    def feed(self, data: bytes) -> bytes:
        is_between = not self._held and not self._decoder.getstate()[0]
        if is_between and not data.translate(None, _ORDINARY_BYTES):
            return data
        return self._filter(self._decoder.decode(data))

    def end(self) -> bytes:
        """Drops an unfinished sequence, and undoes what would hide or garble later output."""
        rest = self._filter(self._decoder.decode(b"", True))
        undo, self._undo, self._held = self._undo, {}, ""
        return rest + "".join(undo.values()).encode()

    def _filter(self, text: str) -> bytes:
        plain, *pieces = (self._held + text.translate(_NORMAL)).split(ESC)
        shown, self._held = [plain], ""
        for index, piece in enumerate(pieces):
            following = pieces[index + 1] if index + 1 < len(pieces) else None
            if (found := self._sequence(piece, following)) is not None:
                shown.append(found)
            elif following is None:
                self._held = ESC + piece[: MAX_SEQUENCE + 1]
            elif not following and index + 2 == len(pieces) and piece.startswith("]"):
                self._held = ESC + piece[: MAX_SEQUENCE + 1] + ESC  # half of a terminator
                break
        return "".join(shown).encode(self._encoding, "surrogateescape")

    def _sequence(self, piece: str, following: str | None) -> str | None:
        """What to show of the text between two ESCs. None if its sequence has no end there."""
        if piece and piece[0] in _OPENS_STRING:
            return self._string(piece, following)
        is_csi = piece.startswith("[")
        last = "?" if is_csi else "/"
        for at in range(is_csi, len(piece)):
            if not " " <= piece[at] <= last:
                if not " " <= piece[at] <= "~":
                    return piece[at:]  # a character that cannot belong to the sequence ends it
                body = piece[is_csi : at + 1]
                return (self._csi(body) if is_csi else self._escape(body)) + piece[at + 1 :]
        return None

    def _string(self, piece: str, following: str | None) -> str | None:
        # A newline also ends the string, or one stray byte would swallow all later output.
        if ends := [at for at in (piece.find(BEL), piece.find("\n")) if at >= 0]:
            at = min(ends)
            return self._link(piece[:at], BEL) + piece[at + 1 :] if piece[at] == BEL else piece[at:]
        return self._link(piece, ESC + "\\") if following and following[0] == "\\" else None

    def _link(self, body: str, terminator: str) -> str:
        if not body.startswith("]8;") or len(body) > MAX_SEQUENCE or not body.isprintable():
            return ""
        _, separator, address = body[3:].partition(";")
        if not separator or (address and not address.lower().startswith(_LINK_SCHEMES)):
            return ""
        self._undo["link"] = _END_LINK if address else ""
        return ESC + body + terminator

    def _escape(self, body: str) -> str:
        if body not in _ESCAPES:
            return ""
        if body[0] in "()":
            self._undo[body[0]] = "" if body[1] == "B" else f"{ESC}{body[0]}B"
        return ESC + body

    def _csi(self, body: str) -> str:
        if body in _QUESTIONS:
            return f"{ESC}[{body}" if self._may_ask else ""
        if len(body) > 256:
            return ""
        is_private = body[0] == "?"
        command = body[is_private:].lstrip("0123456789;:")
        parameters = body[is_private : -len(command)]
        if command in ("h", "l"):
            return self._modes(is_private, parameters, command)
        if is_private or command not in _DRAWING:
            return ""
        if command == "J" and parameters.lstrip("0") not in ("", "1", "2"):
            return ""  # 3 erases the scrollback
        if command == "T" and ";" in parameters:
            return ""  # this form starts mouse tracking
        if command == "m":
            self._undo["colours"] = f"{ESC}[0m" if parameters.strip("0") else ""
        return f"{ESC}[{body}"

    def _modes(self, is_private: bool, parameters: str, state: str) -> str:
        numbers = [int(word) for word in parameters.split(";") if word.isdigit()]
        if not is_private:
            return f"{ESC}[4{state}" if 4 in numbers else ""  # insert mode
        numbers = [number for number in numbers if number in _MODES]
        for number in numbers:
            if usual := _RESTORED.get(number):
                self._undo[number] = "" if state == usual else f"{ESC}[?{number}{usual}"
        return f"{ESC}[?{';'.join(map(str, numbers))}{state}" if numbers else ""
