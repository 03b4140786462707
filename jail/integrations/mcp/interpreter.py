"""The persistent Python behind `run_python`. This file runs inside the sandbox, never outside.

Each cell is an ordinary call, `python3 -c CELL`, so it is scored, approved, limited and recorded
like any other. That Python loads this file as `sitecustomize`, and instead of running the cell it
hands it on, with its own standard output, and waits:

    python3 -c CELL --- socket --- monitor --- socket pair --- session (holds the variables)

If the call is killed, the monitor sees the socket close, interrupts the session, and kills it if
that does not help. It is a process of its own because C code can keep a thread from ever running.
The call's standard error carries a report, one word and its text on each line: see `cells.py`.
Only the standard library may be used, from Python 3.10 on.
"""

from __future__ import annotations

import io
import os
import select
import signal
import socket
import sys

HOME = os.path.dirname(__file__)
GRACE = 2.0  # seconds for an interrupted cell to end
MAX_CELL = 1 << 17  # the kernel's limit on one argument


def report(fd: int, word: str, text: str = "") -> None:
    with open(fd, "w", closefd=False) as file:
        file.write(f"{word} {text}\n")


def unix_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def hand_over(cell: str) -> int:
    """Pass the cell to the monitor, starting one if need be, and return the cell's status."""
    report(2, "ready")
    # An escalated cell has another PID namespace, and must not find the session in the plain jail.
    own = os.stat("/proc/self/ns/pid")
    address = f"{HOME}/{own.st_dev}-{own.st_ino}"
    monitor = unix_socket()
    if monitor.connect_ex(address):
        start_monitor(address, monitor)
        monitor.connect(address)
    socket.send_fds(monitor, [b"c" + os.fsencode(cell)], [1, 2])
    try:
        return monitor.recv(1)[0]
    except (IndexError, OSError):
        report(2, "died")
        return 1


def start_monitor(address: str, inherited: socket.socket) -> None:
    if os.path.lexists(address):
        os.unlink(address)
    with unix_socket() as listener:
        listener.bind(address)
        listener.listen()
        if os.fork() == 0:
            try:
                inherited.close()
                os.setsid()
                silence(0, 1, 2)
                serve_calls(listener)
            finally:
                os._exit(1)


def silence(*fds: int) -> None:
    null = os.open(os.devnull, os.O_RDWR)
    for fd in fds:
        os.dup2(null, fd)
    if null not in fds:  # as it is when a cell has closed one of them
        os.close(null)


def serve_calls(listener: socket.socket) -> None:
    session = None
    while True:
        with listener.accept()[0] as call:
            cell, fds, _, _ = socket.recv_fds(call, MAX_CELL + 1, 2)
            try:
                if select.select([call], [], [], 0)[0]:
                    continue  # it was killed while it waited, so its cell must not run
                if session is None or not session.is_alive():
                    report(fds[1], "new")
                    session = Session([listener.fileno(), call.fileno(), *fds])
                status = session.run(cell, fds, call)
                if not status:
                    report(fds[1], "died", str(session.end()))
                call.send(status or b"\1")
            except OSError:
                pass  # the call has been killed
            finally:
                for fd in fds:
                    os.close(fd)


class Session:
    """The process that runs cells and holds their variables, as the monitor sees it."""

    def __init__(self, inherited: list[int]) -> None:
        self._channel, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._status: int | None = None
        self._pid = os.fork()
        if self._pid == 0:
            try:
                for fd in (*inherited, self._channel.fileno()):
                    os.close(fd)
                os.setsid()
                serve_cells(theirs)
            finally:
                os._exit(1)
        theirs.close()

    def is_alive(self) -> bool:
        if self._status is None:
            pid, status = os.waitpid(self._pid, os.WNOHANG)
            self._status = os.waitstatus_to_exitcode(status) if pid else None
        return self._status is None

    def run(self, cell: bytes, fds: list[int], call: socket.socket) -> bytes:
        """The cell's status, or nothing if the session is lost."""
        socket.send_fds(self._channel, [cell], fds)
        # A child of the cell's may hold the channel open, so its closing is not the only sign.
        while not (ready := select.select([self._channel, call], [], [], 0.2)[0]):
            if not self.is_alive():
                return b""
        if self._channel not in ready:
            os.killpg(self._pid, signal.SIGINT)
            if not select.select([self._channel], [], [], GRACE)[0]:
                os.killpg(self._pid, signal.SIGKILL)
                return b""
        return self._channel.recv(1)

    def end(self) -> int:
        if self._status is None:
            os.kill(self._pid, signal.SIGKILL)
            self._status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        return self._status


def serve_cells(channel: socket.socket) -> None:
    import itertools
    import warnings

    for name in ("ast", "base64", "linecache", "traceback"):
        __import__(name)  # now, or a file of the workspace's could stand in for it
    own_pid = os.getpid()
    sys.path[:] = ["", *(entry for entry in sys.path if entry != HOME)]
    # Or every Python that a cell starts would hand its code back to this one.
    os.environ["PYTHONPATH"] = os.environ["PYTHONPATH"].partition(":")[2]
    warnings.filterwarnings("ignore", "FigureCanvasAgg is non-interactive")
    for number in itertools.count(1):
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        cell, (output, reports), _, _ = socket.recv_fds(channel, MAX_CELL + 1, 2)
        os.set_inheritable(reports, False)
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.close(output)
        reopen_streams()
        status = run_cell(os.fsdecode(cell[1:]), f"<cell {number}>", reports)
        flush()
        if os.getpid() != own_pid:
            os._exit(status)  # the cell forked, and this is its child
        silence(1, 2)
        os.close(reports)
        channel.send(bytes([status]))


def run_cell(cell: str, name: str, reports: int) -> int:
    try:
        try:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            value = evaluate(cell, name)
            if value is not None:
                show(f"{value!r}\n")
            send_figures(value, reports)
        finally:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            return (stop.code or 0) & 0xFF
        show(f"{stop.code}\n")
        return 1
    except BaseException as error:
        show(explained(error))
        return 1
    return 0


def evaluate(cell: str, name: str) -> object:
    """Run it as `__main__`, so that pickle finds its functions. Return its last expression."""
    import ast
    import linecache

    linecache.cache[name] = (len(cell), None, cell.splitlines(keepends=True), name)
    tree = compile(cell, name, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
    assert isinstance(tree, ast.Module)
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    variables = vars(sys.modules["__main__"])
    exec(compile(tree, name, "exec", dont_inherit=True), variables)
    if not isinstance(last, ast.Expr):
        return None
    return eval(compile(ast.Expression(last.value), name, "eval", dont_inherit=True), variables)


def explained(error: BaseException) -> str:
    import traceback

    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))


def show(text: str) -> None:
    """Write without `sys.stdout`, which a cell may have closed or sent elsewhere."""
    flush()
    for fd in (1, 2):
        try:
            with open(fd, "w", encoding="utf-8", errors="backslashreplace", closefd=False) as file:
                file.write(text)
            return
        except OSError:
            continue  # the cell has closed it, or the call has gone; the variables are still good


def reopen_streams() -> None:
    for fd, name in enumerate(("stdout", "stderr"), 1):
        try:
            getattr(sys, name).flush()
        except Exception:  # an earlier cell has closed it, or has put something else there
            raw = io.FileIO(fd, "w", closefd=False)
            stream = io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True)
            # Held twice, or a cell that wraps its buffer anew would have it closed.
            vars(sys).update({name: stream, f"__{name}__": stream})


def flush() -> None:
    """Our streams are unbuffered, but a cell may have replaced them with its own."""
    for name in ("stdout", "stderr"):
        try:
            getattr(sys, name).flush()
        except Exception:
            continue  # as in `show`, or the cell has closed it


def send_figures(value: object, reports: int) -> None:
    """Report every open pyplot figure, and the last expression if that is a figure."""
    pyplot, module = map(sys.modules.get, ("matplotlib.pyplot", "matplotlib.figure"))
    figures = [pyplot.figure(number) for number in pyplot.get_fignums()] if pyplot else []
    if module and isinstance(value, module.Figure) and value not in figures:
        figures.append(value)
    if pyplot:
        pyplot.close("all")  # first, or one that cannot be drawn would fail every later cell
    for figure in figures:
        import base64

        figure.savefig(image := io.BytesIO(), format="png", bbox_inches="tight")
        report(reports, "figure", base64.b64encode(image.getvalue()).decode())


if __name__ == "sitecustomize":
    os._exit(hand_over(sys.orig_argv[-1]))
