"""Inside a new network namespace: brings loopback up, and runs [[command, environment], ...] side by side."""

import fcntl
import json
import os
import socket
import struct
import subprocess
import sys

SET_INTERFACE_FLAGS, UP = 0x8914, 0x1

with socket.socket() as handle:
    fcntl.ioctl(handle, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", UP))
children = [subprocess.Popen(command, env=os.environ | environment) for command, environment in json.loads(sys.argv[1])]
try:
    statuses = [child.wait(600) for child in children]
finally:
    for child in children:
        child.terminate()
sys.exit(any(statuses))
