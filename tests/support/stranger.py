"""Tries the sockets that are named on stdin as another user, and prints what came of each. Root starts it."""

import contextlib
import encodings.idna  # noqa: F401 (the other user may be unable to read this Python's files)
import json
import os
import socket
import struct
import sys
from concurrent.futures import ThreadPoolExecutor

NOBODY = 65534
HTTP, STORE_PING = b"GET /health HTTP/1.0\r\n\r\n", struct.pack("<BIBI", 0, 0x3C85F7CE, 13, 1)


def attempt(address):
    family = socket.AF_UNIX if isinstance(address, str) else socket.AF_INET6 if ":" in address[0] else socket.AF_INET
    for greeting in (HTTP, STORE_PING):
        with socket.socket(family) as probe:
            probe.settimeout(2)
            if probe.connect_ex(address if isinstance(address, str) else tuple(address)):
                return "closed"
            with contextlib.suppress(OSError):
                probe.sendall(greeting)
                if probe.recv(1):
                    return "answers"
    return "silent"


if __name__ == "__main__":
    if os.geteuid() == 0:
        os.setgroups([])
        os.setgid(NOBODY)
        os.setuid(NOBODY)
    with ThreadPoolExecutor(32) as threads:
        print(json.dumps(list(threads.map(attempt, json.load(sys.stdin)))))
