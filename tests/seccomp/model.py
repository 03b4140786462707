"""Independent readings of a filter: a BPF interpreter, the rules themselves, and libseccomp's."""

import json
import operator
import struct
import tempfile

import pyseccomp

from jail import seccomp
from jail.seccomp import compiler, guard
from jail.seccomp.rules import ACTIONS, ERRNO, MACHINES, U64, USER_NOTIF

BOTH = list(MACHINES)


def profile(default, *entries, **more):
    return {"defaultAction": f"SCMP_ACT_{default}", "syscalls": list(entries), **more}


def entry(names, action, *tests, **more):
    """`tests` are (index, op, value) or (index, op, value, valueTwo)."""
    args = [
        {"index": index, "op": f"SCMP_CMP_{op}", "value": value, "valueTwo": sum(second)}
        for index, op, value, *second in tests
    ]
    return {"names": names.split(), "action": f"SCMP_ACT_{action}", "args": args, **more}


def decode(program):
    return list(struct.iter_unpack("=HBBI", program))


def interpret(code, arch, number, args=()):
    """Run a filter. With `args=None` it gives None on reading one, like the kernel's cache."""
    data = struct.pack("=IIQ6Q", number, arch, 0, *[*(args or ()), 0, 0, 0, 0, 0, 0][:6])
    at = word = 0
    while True:
        op, jt, jf, k = code[at]
        at += 1
        if op == 0x06:
            return k
        if op == 0x20:
            if args is None and k > 4:
                return None
            [word] = struct.unpack_from("=I", data, k)
        elif op == 0x54:
            word &= k
        elif op == 0x05:
            at += k
        else:
            at += jt if {0x15: word == k, 0x25: word > k, 0x35: word >= k}[op] else jf


def first_match(rules, args):
    def holds(test):
        return getattr(operator, test.op.lower())(args[test.arg] & test.mask, test.value)

    return next(rule.action for rule in rules if all(map(holds, rule.conditions)))


def arguments(rules, rng):
    """Six arguments that tend to lie on, or one bit from, the edges of a call's conditions."""
    args = [rng.choice([0, rng.getrandbits(6), rng.getrandbits(64)]) for _ in range(6)]
    for rule in rng.choices(rules, k=2):
        for test in rule.conditions:
            value = test.value | rng.getrandbits(64) & ~test.mask
            near = [value + 1, value - 1, value ^ 1 << rng.randrange(64)]
            args[test.arg] = rng.choice([value, value, value, *near]) & U64
    return args


def by_libseccomp(spec, table):
    """An OCI object, compiled whole by libseccomp as a container runtime would."""

    def action(name, errno):
        return ACTIONS[name] | errno if name == "SCMP_ACT_ERRNO" else ACTIONS[name]

    default = action(spec["defaultAction"], spec.get("defaultErrnoRet", 1))
    context = pyseccomp.SyscallFilter(default)
    if pyseccomp.system_arch() != table.machine.audit:
        context.add_arch(table.machine.audit)
        context.remove_arch(pyseccomp.Arch.NATIVE)
    for item in spec["syscalls"]:
        verdict = action(item["action"], item.get("errnoRet", 1))
        tests = [
            pyseccomp.Arg(a["index"], getattr(pyseccomp, a["op"][9:]), a["value"], a["valueTwo"])
            for a in item.get("args", ())
        ]
        for name in item["names"]:
            if verdict != default and known_to_libseccomp(name, table):
                context.add_rule(verdict, name, *tests)
    with tempfile.TemporaryFile() as file:
        context.export_bpf(file)
        file.seek(0)
        return decode(file.read())


def known_to_libseccomp(name, table):
    return pyseccomp.resolve_syscall(table.machine.audit, name) >= 0


class Built:
    """A profile compiled for any machine."""

    def __init__(self, source, machine="x86_64", deny_setid=False, watch=False):
        text = seccomp.read(source) if isinstance(source, str) else json.dumps(source).encode()
        self.table = guard.table("test", text, machine, deny_setid)
        fields = compiler.compile_table(self.table, watch=watch)
        self.filter = seccomp.Filter(**fields, builtin=False)
        self.code = decode(self.filter.program)

    def number(self, call):
        return self.table.names.index(call) if isinstance(call, str) else call

    def kernel(self, call, *args):
        """What the program returns."""
        return interpret(self.code, self.table.machine.audit, self.number(call), args)

    def outcome(self, call, *args):
        """What the caller gets, once init has answered as `Filter` tells it to."""
        action, number = self.kernel(call, *args), self.number(call)
        if action != USER_NOTIF:
            return action
        assert self.filter.notify
        if number in self.filter.watched:
            return ACTIONS["SCMP_ACT_ALLOW"]
        return ERRNO | self.filter.errnos.get(number, self.filter.default_errno)
