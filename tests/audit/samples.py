import time

from jail.audit import reader, writer
from jail.receipt import Assessment, Change, Event, Reason, Receipt, Usage

POLICY = {"memory": 2 << 30, "network": "none", "env": ["TOKEN"]}
MOUNTS = [{"kind": "overlay", "target": "/srv/app"}]
ENFORCED = {"memory": "cgroup2"}
EVENTFUL = {
    "labels": {"agent": "reviewer"},
    "usage": Usage(0.25, 3 << 20, 0.5, 2, 2048),
    "risk": Assessment(25, (Reason("network", 25, "opens a connection", "line 3"),)),
    "changes": [Change("out.csv", "added"), Change("old\udcff.txt", "deleted")],
    "events": [Event(1800000000.5, "http", "api.example.com", False, 3, {"method": "POST"})],
}


def sample(**fields):
    return Receipt(
        **{
            "format": 1,
            "id": writer.new_id(),
            "argv": ["python", "script.py"],
            "cwd": "/srv/app",
            "started": time.time(),
            "duration": 0.0,
            "labels": {},
            "policy": POLICY,
            "mounts": MOUNTS,
            "runner": "jail",
            "runtime": None,
            "returncode": 0,
            "reason": "exited",
            "usage": Usage(),
            "enforced": ENFORCED,
            "risk": Assessment(),
            "changes": [],
            "events": [],
            "sandbox": None,
            "snapshot": None,
        }
        | fields
    )


def unfinished(**fields):
    return sample(reason="interrupted", returncode=None, **fields)


def store(**fields):
    receipt = sample(**fields)
    writer.finish(receipt)
    return receipt


def stored_ids():
    return [receipt.id for receipt in reader.runs()]


def segment(home):
    return max((home / "receipts").iterdir())


def append(home, data):
    with segment(home).open("ab") as file:
        file.write(data)
