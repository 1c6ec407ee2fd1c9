"""Loaded by every Python process that a fault test starts, workers included.

It logs what the process renames, imports and connects to, and holds it at the test's gates.
A gate is `name: [audit event, pattern, n]`: from its n-th match in a process, the thread that
caused the event leaves a file `name.PID` and waits until the file `name-open` exists.
"""

import json
import os
import re
import sys
import time
from collections import Counter
from contextlib import suppress

FOLDER, GATES = json.loads(os.environ["FAULT_GATES"])
LOGGED = {"os.rename", "import", "socket.connect", "socket.getaddrinfo", "socket.sendto"}
WATCHED = LOGGED | {event for event, _, _ in GATES.values()}
log = os.open(f"{FOLDER}/log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
matches = Counter()


def audit(event, arguments):
    if event not in WATCHED or (event == "import" and "." in arguments[0]):
        return
    text = " ".join(str(value) for value in arguments[:2] if value is not None)
    if event in LOGGED:
        with suppress(OSError):  # a test's limit on file size is not meant for this log
            os.write(log, json.dumps([os.getpid(), event, text]).encode() + b"\n")
    for name, (gated, pattern, nth) in GATES.items():
        if event == gated and re.search(pattern, text):
            matches[name] += 1
            if matches[name] >= nth:
                os.close(os.open(f"{FOLDER}/{name}.{os.getpid()}", os.O_CREAT))
                while not os.path.exists(f"{FOLDER}/{name}-open"):
                    time.sleep(0.02)


sys.addaudithook(audit)
