"""Runs a command once per rank, with torch's variables. Unlike torchrun it starts at once, and it
lets the other ranks live when one fails.

usage: start.py PREFIXES COMMAND...   PREFIXES is a JSON list with a command prefix for each rank.
"""

import json
import os
import socket
import subprocess
import sys

prefixes, command = json.loads(sys.argv[1]), sys.argv[2:]
with socket.create_server(("127.0.0.1", 0)) as listener:
    port = listener.getsockname()[1]
shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(len(prefixes))}
ranks = [
    subprocess.Popen([*prefix, *command], env={**shared, **os.environ, "RANK": str(rank)})
    for rank, prefix in enumerate(prefixes)
]
sys.exit(any([process.wait() for process in ranks]))
