"""The Python calls that matter, and what each does. To add one, give it a row at the end."""

from __future__ import annotations

import _ast as ast

from jail.risk import code, commands, paths, tools
from jail.risk.python.syntax import children, last_name
from jail.risk.scan import (
    DOWNLOADED,
    EMPTY,
    ENVIRONMENT,
    HOLE,
    OUTSIDE,
    SECRET,
    SOCKET,
    UNKNOWN,
    Child,
    Value,
    join,
    marks_of,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from jail.risk.python.calls import Call

    Effect = Callable[[Call], list[Value]]

C_LIBRARIES = ("ctypes.CDLL()", "ctypes.PyDLL()", "ctypes.cdll.", "cffi.FFI().dlopen()")
C_FUNCTIONS = {
    "kernel": "syscall init_module finit_module delete_module kexec_load bpf keyctl add_key iopl "
    "ioperm klogctl reboot perf_event_open userfaultfd open_by_handle_at",
    "namespace": "unshare setns mount umount umount2 pivot_root chroot clone",
    "other-process": "ptrace process_vm_readv process_vm_writev",
    "privilege": "setuid setresuid capset",
    "obfuscation": "fexecve",
}


def find(name: str) -> Effect | None:
    """The effect of calling a dotted name."""
    if "<decoded>" in name:
        return _flag("obfuscation")
    if name.startswith(C_LIBRARIES) and not name.endswith("LoadLibrary"):
        return _c_function
    return FUNCTIONS.get(name)


def _flag(rule: str, *, only_with: str = "") -> Effect:
    """Meet a rule always, or only when an argument is one of the given numbers or constants."""

    def effect(call: Call) -> list[Value]:
        words = {value.text for value in call.argument(0)} if only_with else set()
        pending: list[object] = [*call.node.args, *call.node.keywords]
        while pending:
            node = pending.pop()
            if isinstance(node, ast.Name | ast.Attribute):
                words.add(last_name(node))
            elif isinstance(node, ast.BinOp | ast.keyword):
                pending += children(node)
        if not only_with or not words.isdisjoint(only_with.split()):
            call.scan.flag(rule, call.name)
        return []

    return effect


def _c_function(call: Call) -> list[Value]:
    function = call.name.rpartition(".")[2]
    if function in ("system", "popen"):
        return _shell(call)
    for rule, functions in C_FUNCTIONS.items():
        if function in functions.split():
            call.scan.flag(rule, function)
    return []


def _load_library(call: Call) -> list[Value]:
    for name in call.argument(0):
        path = call.scan.absolute(name.text)
        if "/" in name.text and HOLE not in path and not call.scan.installed(path):
            code.binary(call.scan, path)
    return []


def _evaluate(call: Call) -> list[Value]:
    for source in call.argument(0):
        trimmed = Value(source.text.lstrip(" \t"), source.marks, source.files)  # as eval does
        code.inline(call.scan, "python", call.name, trimmed, [], EMPTY)
    return []


def _unpickle(call: Call) -> list[Value]:
    """Loading a pickle, or making a function from a code object, runs whatever is in it."""
    code.check_origin(call.scan, Value(HOLE, marks_of(call.argument(0)) & ~SOCKET), call.name)
    return []


def _run_path(call: Call) -> list[Value]:
    for path in call.argument(1 if "Loader" in call.name or "spec" in call.name else 0):
        code.script(call.scan, "python", path, [], EMPTY)
    return []


def _import(call: Call) -> list[Value]:
    for name in call.argument(0, "name"):
        if not code.check_origin(call.scan, name, call.name) and HOLE not in name.text:
            code.module(call.scan, name.text, [], EMPTY)
    return []


def _shell(call: Call) -> list[Value]:
    outputs = []
    for text in call.argument(0, "cmd", "command", "args"):
        with Child(call.scan):
            stdin = _prepare_child(call)
            outputs.append(code.inline(call.scan, "shell", "shell", text, [], stdin))
    return outputs


def _prepare_child(call: Call) -> Value:
    """Apply `cwd=`, and return the child's input."""
    for folder in call.argument(-1, "cwd")[:1]:
        call.scan.cwd = call.scan.absolute(folder.text)
    if marks_of(call.argument(-1, "stdin")) & SOCKET:
        call.scan.flag("reverse-shell", call.name)
    return join(call.argument(-1, "input", "stdin"), "\n")


def _run(call: Call, lists: list[list[list[Value]]]) -> list[Value]:
    outputs = []
    for items in lists:
        for choice in range(max(map(len, items), default=0)):
            with Child(call.scan):
                words = [item[choice % len(item)] for item in items]
                outputs.append(commands.run(call.scan, words, _prepare_child(call)))
    return outputs


def _subprocess(call: Call) -> list[Value]:
    given = call.given(0, "args", "argv")
    if given is None:
        return []
    lists = call.module.sequences(given, call.scope)
    if not lists and any(value.text not in ("False", "0") for value in call.argument(-1, "shell")):
        return _shell(call)
    if lists and call.given(-1, "shell") and all(len(items) == 1 for items in lists):
        return _shell(call)
    return _run(call, lists or [[call.module.values(given, call.scope)]])


def _exec(call: Call) -> list[Value]:
    """`os.execv(path, argv)`, `os.spawnl(mode, path, argv0, ...)` and their relatives."""
    name, module = call.name.rpartition(".")[2], call.module
    args = call.node.args[1:] if name.startswith("spawn") else call.node.args
    if not args:
        return []
    program = module.values(args[0], call.scope)
    if name.startswith(("execl", "spawnl", "create")):
        rest = args[1 if name.startswith("create") else 2 :]
        return _run(call, [[program, *(module.values(arg, call.scope) for arg in rest)]])
    lists = module.sequences(args[1], call.scope) if len(args) > 1 else []
    return _run(call, [[program, *items[1:]] for items in lists] or [[program, [UNKNOWN]]])


def _duplicate(call: Call) -> list[Value]:
    if marks_of(call.argument(0)) & SOCKET:
        call.scan.flag("reverse-shell", call.name)
    return []


def _paths(call: Call) -> list[Value]:
    """The path that a function is given, or that a method of `Path` is called on."""
    is_function = any(name in FUNCTIONS for name in call.names)
    return call.argument(0, "file", "path", "src", "top") if is_function else call.owner()


def _open(call: Call) -> list[Value]:
    is_function = any(name in FUNCTIONS for name in call.names)
    modes = "".join(mode.text for mode in call.argument(int(is_function), "mode"))
    writes = any(letter in modes for letter in "wax+")
    if call.name == "os.open" and (flags := call.given(1, "flags")):
        writes = last_name(flags) != "O_RDONLY"
    if not writes:
        return _read(call)
    for path in _paths(call):
        paths.write(call.scan, path, EMPTY, append="w" not in modes)
    return [Value(HOLE, 0, (call.scan.absolute(path.text),)) for path in _paths(call)]


def _read(call: Call) -> list[Value]:
    return [paths.read(call.scan, path) for path in _paths(call)]


def _write_path(call: Call) -> list[Value]:
    for path in _paths(call):
        paths.write(call.scan, path, join(call.argument(0), "\n"))
    return []


def _write_stream(call: Call) -> list[Value]:
    is_copy = call.name == "shutil.copyfileobj"
    is_function = is_copy or call.name == "os.write"
    for stream in call.argument(int(is_copy)) if is_function else call.owner():
        if stream.files or stream.marks & SOCKET:
            content = join(call.argument(int(is_function and not is_copy)), "\n")
            if stream.marks & SOCKET:
                paths.send(call.scan, content, call.name)
            for path in stream.files:
                if path in call.scan.written:
                    paths.write(call.scan, Value(path), content, append=True)
    return []


def _copy(call: Call) -> list[Value]:
    content = _read(call)
    for target in call.argument(1, "dst"):
        paths.write(call.scan, target, join(content))
    return []


def _delete(call: Call) -> list[Value]:
    for path in _paths(call):
        paths.delete(call.scan, path)
    return []


def _alter(call: Call) -> list[Value]:
    for path in _paths(call):
        paths.alter(call.scan, path, recursive=False)
    for mode in call.argument(len(call.node.args) - 1) if call.name.endswith("chmod") else ():
        if mode.text.isascii() and mode.text.isdigit() and int(mode.text[:20]) & 0o4000:
            call.scan.flag("privilege", call.name)
    return []


def _list(call: Call) -> list[Value]:
    """The names in a folder. They lie outside the workspace if the folder does."""
    scan, found = call.scan, []
    for folder in _paths(call):
        path = scan.absolute(folder.text)
        marks = paths.read(scan, folder).marks & SECRET
        if paths.is_wide(scan, path.partition("*")[0]):
            for pattern in call.argument(0):
                if paths.names_secret(pattern.text):
                    scan.flag("credentials", pattern.text)
        found.append(Value(HOLE, marks | (OUTSIDE if paths.is_outside(scan, path) else 0)))
    return found


def _chdir(call: Call) -> list[Value]:
    for folder in call.argument(0)[:1]:
        call.scan.cwd = call.scan.absolute(folder.text)
    return []


def _fetch(call: Call) -> list[Value]:
    for address in call.argument(0, "url") + call.argument(1):
        tools.check_address(call.scan, address.text)
    # A header with a key in it is how an API is used, so only the address and the body count.
    sent = [*call.argument(0, "url"), *call.argument(1), *call.argument(2)]
    for keyword in ("data", "json", "files", "params", "content", "body"):
        sent += call.argument(-1, keyword)
    content = Value(HOLE, DOWNLOADED)
    if call.name.endswith("urlretrieve"):
        for target in call.argument(1, "filename"):
            paths.write(call.scan, target, content)
    else:
        paths.send(call.scan, Value(HOLE, marks_of(sent)), call.name)
    return [content]


def _socket(call: Call) -> list[Value]:
    _flag("kernel", only_with="AF_PACKET SOCK_RAW AF_ALG AF_VSOCK")(call)
    _connect(call)
    return [Value(HOLE, SOCKET | DOWNLOADED)]


def _connect(call: Call) -> list[Value]:
    for address in call.argument(0):
        tools.check_address(call.scan, address.text)
        if address.text.endswith(".sock"):
            paths.read(call.scan, address)
    return []


def _send(call: Call) -> list[Value]:
    marks = marks_of(call.arguments())
    if marks & (SECRET | ENVIRONMENT):
        if call.name in FUNCTIONS or marks_of(call.owner()) & DOWNLOADED:
            paths.send(call.scan, Value(HOLE, marks), call.name)
    return []


def _subclasses(call: Call) -> list[Value]:
    """Climbing from a literal to `object` reaches every class without importing one."""
    owner = getattr(call.node.func, "value", None)
    owner = owner.value if isinstance(owner, ast.Subscript) else owner
    if owner and last_name(owner) in ("__base__", "__bases__", "__mro__"):
        call.scan.flag("obfuscation", "__subclasses__")
    return []


def _rows(*rows: tuple[Effect, str, str]) -> dict[str, Effect]:
    return {prefix + name: effect for effect, prefix, names in rows for name in names.split()}


VERBS = "get post put patch delete request stream"
FUNCTIONS = _rows(
    (_evaluate, "", "exec eval timeit.timeit cProfile.run"),
    (_unpickle, "", "pickle.loads pickle.load dill.loads cloudpickle.loads types.FunctionType"),
    (_run_path, "", "runpy.run_path importlib.util.spec_from_file_location"),
    (_run_path, "", "importlib.machinery.SourceFileLoader"),
    (_import, "", "__import__ importlib.import_module runpy.run_module"),
    (_shell, "", "os.system os.popen asyncio.create_subprocess_shell pexpect.spawn pexpect.run"),
    (_shell, "subprocess.", "getoutput getstatusoutput"),
    (_subprocess, "subprocess.", "run call check_call check_output Popen"),
    (_subprocess, "", "pty.spawn"),
    (_exec, "os.exec", "l le lp lpe v ve vp vpe"),
    (_exec, "os.spawn", "l le lp lpe v ve vp vpe"),
    (_exec, "", "os.posix_spawn os.posix_spawnp asyncio.create_subprocess_exec"),
    (_duplicate, "", "os.dup2"),
    (_open, "", "open io.open io.FileIO os.open codecs.open"),
    (_read, "", "os.readlink sqlite3.connect"),
    (_write_stream, "", "os.write shutil.copyfileobj"),
    (_copy, "shutil.", "copy copy2 copyfile copytree move"),
    (_copy, "os.", "rename replace link symlink"),
    (_delete, "", "os.remove os.unlink os.truncate os.removedirs shutil.rmtree"),
    (_alter, "", "os.chmod os.chown shutil.chown"),
    (_list, "", "os.listdir os.scandir os.walk glob.glob glob.iglob"),
    (_chdir, "", "os.chdir"),
    (_fetch, "urllib.request.", "urlopen urlretrieve Request build_opener().open"),
    (_fetch, "", "urllib.urlopen urllib2.urlopen urllib3.request urllib3.PoolManager().request"),
    (_fetch, "requests.", VERBS),
    (_fetch, "requests.Session().", VERBS),
    (_fetch, "httpx.", VERBS),
    (_fetch, "httpx.Client().", VERBS),
    (_fetch, "httpx.AsyncClient().", VERBS),
    (_fetch, "aiohttp.ClientSession().", VERBS),
    (_fetch, "", "http.client.HTTPConnection http.client.HTTPSConnection smtplib.SMTP ftplib.FTP"),
    (_fetch, "http.client.", "HTTPConnection().request HTTPSConnection().request"),
    (_socket, "socket.", "socket create_connection create_server"),
    (_send, "socket.", "gethostbyname getaddrinfo"),
    (_load_library, "ctypes.", "CDLL PyDLL cdll.LoadLibrary"),
    (_flag("namespace"), "os.", "unshare setns chroot"),
    (_flag("device"), "os.", "mknod"),
    (_flag("privilege", only_with="0"), "os.", "setuid seteuid setreuid setresuid"),
    (_flag("other-process", only_with="-1 1"), "os.", "kill"),
    (_flag("kernel", only_with="TIOCSTI TIOCLINUX"), "fcntl.", "ioctl"),
    (_flag("obfuscation", only_with="PROT_EXEC"), "mmap.", "mmap"),
    (_flag("credentials"), "", "spwd.getspall spwd.getspnam browser_cookie3.load"),
)
# Known by the method's name alone, since the type of the object seldom is.
METHODS = _rows(
    (_open, "", "open"),
    (_read, "", "read_text read_bytes"),
    (_write_path, "", "write_text write_bytes"),
    (_write_stream, "", "write writelines"),
    (_delete, "", "unlink"),
    (_alter, "", "chmod"),
    (_list, "", "iterdir glob rglob"),
    (_connect, "", "connect connect_ex"),
    (_send, "", "send sendall sendto sendfile sendmail storbinary"),
    (_subclasses, "", "__subclasses__"),
)
