"""What works under stock spawn, and so should cost no more. Its children need no torch."""

import operator
import time

import numpy as np

_COUNT = 5000


def listen(pipe):
    pipe.send(None)
    while pipe.recv_bytes():
        pass


def measure_all(context, shell, repeat):
    result = {}
    with context.Pool(2) as pool:
        tasks = [np.zeros(4)] * _COUNT
        result["tasks"] = repeat(lambda: list(pool.imap(operator.neg, tasks)))

    near, far = context.Pipe()
    (listener := context.Process(target=listen, args=[far])).start()
    near.recv()
    message = "step", np.zeros(4, "float32"), {"reward": np.float64(1)}
    result["messages"] = repeat(lambda: [*map(near.send, [message] * _COUNT)], time.thread_time)
    near.send_bytes(b"")
    listener.join()

    def short_pool():
        with context.Pool(2) as pool:
            pool.apply(int)

    shell.user_ns["unrelated"] = [*range(10**7)]
    result["pool"] = repeat(short_pool)
    del shell.user_ns["unrelated"]

    def cells(sources):
        for source in sources:
            shell.run_cell(source, store_history=True)

    cells(f"def step_{n}(): pass\nloss_{n} = {n}" for n in range(2000))
    result["cells"] = repeat(lambda: cells(["epoch = 1"] * 100), time.process_time)
    return result
