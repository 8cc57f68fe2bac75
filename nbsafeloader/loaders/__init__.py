"""Runs a DataLoader's workers: sends them the dataset, brings back batches, and explains errors.

torch's own iterator and worker loop still do the loading. We wrap them and replace their queues.

A dataset goes out, in the parent:

1. `iter(loader)` arrives in `hooks._iterate`, which lets torch build its iterator.
2. torch calls `Process.start()` for each worker. `shim.start_process` passes that to
   `worker_start.plan`, which creates a `WorkerGroup`, pickles the dataset once for all workers
   (`payload.sender`), and makes `worker.run` the target of the process.
3. `processes.parent.start` gives the job to an interpreter. There `processes.child.runner`
   unpickles the dataset and calls `worker.run`.

A batch comes back:

4. `worker.run` calls torch's worker loop, which gets indices from `worker._IndexQueue.get` and
   reads the samples. `sample_tracker` records which sample it is on.
5. The loop passes the batch to `worker._ResultQueue.put`. `batches.ResultPickler` pickles it, with
   large tensors in shared memory, and a thread writes it to the worker's pipe.
6. In the parent, `next(iterator)` arrives in `hooks._next_batch`, which calls torch's `__next__`.
   That asks its result queue, and `WorkerGroup.get` answers from the workers' pipes.

`failures` explains exceptions and timeouts. If a worker uses an object that could not be sent,
`fallback` carries on in the parent, through `simulation`. `code_versions` notices redefinitions.

This package may import `processes` and the packages below that one.
"""
