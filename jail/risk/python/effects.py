"""The Python calls that matter, and what each does. To add one, give it a row at the end."""

from __future__ import annotations

import _ast as ast

from jail.risk import code, network, paths
from jail.risk.python import files, processes
from jail.risk.python.syntax import children, last_name
from jail.risk.scan import (
    DECODED,
    DOWNLOADED,
    EMPTY,
    ENVIRONMENT,
    HOLE,
    SECRET,
    SOCKET,
    Value,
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
    """Flag a rule always, or only when an argument is one of the given numbers or constants."""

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
        return processes.shell(call)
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


def _load_code(call: Call) -> list[Value]:
    code.check_origin(call.scan, Value(HOLE, marks_of(call.argument(0)) & ~SOCKET), call.name)
    return []


def _unpickle(call: Call) -> list[Value]:
    """A pickle can run anything, but encoding one is the usual way to pass data as text."""
    is_only_encoded = marks_of(call.argument(0)) & (DECODED | DOWNLOADED) == DECODED
    if not (is_only_encoded and call.scan.is_sealed):
        return _load_code(call)

    from jail.risk.python.pickles import names_a_runner

    call.scan.flag("obfuscation" if names_a_runner(call) else "dynamic-code", call.name)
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


def _extend_path(call: Call) -> list[Value]:
    call.scan.module_roots += [root.text for root in call.argument(len(call.node.args) - 1)[:1]]
    return []


def _fetch(call: Call) -> list[Value]:
    for address in call.argument(0, "url") + call.argument(1):
        network.check_address(call.scan, address.text)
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
        network.check_address(call.scan, address.text)
        if address.text.endswith(".sock"):
            paths.read(call.scan, address)
    return []


def _send(call: Call) -> list[Value]:
    marks = marks_of(call.arguments())
    if marks & (SECRET | ENVIRONMENT):
        if not call.is_method or marks_of(call.owner()) & DOWNLOADED:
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
    (_unpickle, "", "pickle.loads pickle.load dill.loads cloudpickle.loads"),
    (_load_code, "", "types.FunctionType"),
    (_run_path, "", "runpy.run_path importlib.util.spec_from_file_location"),
    (_run_path, "", "importlib.machinery.SourceFileLoader"),
    (_import, "", "__import__ importlib.import_module runpy.run_module"),
    (_extend_path, "", "sys.path.insert sys.path.append site.addsitedir"),
    (
        processes.shell,
        "",
        "os.system os.popen asyncio.create_subprocess_shell pexpect.spawn pexpect.run",
    ),
    (processes.shell, "subprocess.", "getoutput getstatusoutput"),
    (processes.subprocess, "subprocess.", "run call check_call check_output Popen"),
    (processes.subprocess, "", "pty.spawn"),
    (processes.execute, "os.exec", "l le lp lpe v ve vp vpe"),
    (processes.execute, "os.spawn", "l le lp lpe v ve vp vpe"),
    (processes.execute, "", "os.posix_spawn os.posix_spawnp asyncio.create_subprocess_exec"),
    (processes.duplicate, "", "os.dup2"),
    (files.open_file, "", "open io.open io.FileIO os.open codecs.open"),
    (files.read, "", "os.readlink sqlite3.connect"),
    (files.write_stream, "", "os.write shutil.copyfileobj"),
    (files.copy, "shutil.", "copy copy2 copyfile copytree move"),
    (files.copy, "os.", "rename replace link symlink"),
    (files.delete, "", "os.remove os.unlink os.truncate os.removedirs shutil.rmtree"),
    (files.alter, "", "os.chmod os.chown shutil.chown"),
    (files.list_folder, "", "os.listdir os.scandir os.walk glob.glob glob.iglob"),
    (files.chdir, "", "os.chdir"),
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
# These match by the method's name alone, since the object's type is seldom known.
METHODS = _rows(
    (files.open_file, "", "open"),
    (files.read, "", "read_text read_bytes"),
    (files.write_path, "", "write_text write_bytes"),
    (files.write_stream, "", "write writelines"),
    (files.delete, "", "unlink"),
    (files.alter, "", "chmod"),
    (files.list_folder, "", "iterdir glob rglob"),
    (_connect, "", "connect connect_ex"),
    (_send, "", "send sendall sendto sendfile sendmail storbinary"),
    (_subclasses, "", "__subclasses__"),
)
