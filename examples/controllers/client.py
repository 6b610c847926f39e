"""A PD controller for the arm, on ZeroMQ. Its argument is the bench's controller.socket."""

import sys

import msgpack
import zmq

context = zmq.Context()
samples, commands = context.socket(zmq.SUB), context.socket(zmq.PUB)
samples.subscribe(b"block  ")
samples.bind(f"ipc://{sys.argv[1]}.samples")
commands.bind(f"ipc://{sys.argv[1]}.commands")

x, seq = {}, {}
while samples.poll(2000 if x else None):  # the run is over when the samples stop
    while samples.poll(0):  # after a stall, only the newest sample of each sensor counts
        block = msgpack.unpackb(samples.recv().split(b" ", 2)[2])
        x[block["channel"]] = memoryview(block["values"]).cast("d")[-1]
        seq[block["channel"]] = block["seq"]
    if len(x) == 4 and len(set(seq.values())) == 1:
        u = {f"u{j}": -30.0 * x[f"q{j}"] - 4.0 * x[f"dq{j}"] for j in (1, 2)}
        commands.send(b"command  " + msgpack.packb({"seq": seq["q1"], "values": u}))
