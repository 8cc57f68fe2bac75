"""The side of a process that starts children. Start reading at start.py.

start               the path from Process.start() to a job that has been sent
supervisor          the owner of everything below, one for each parent process
child_handle        one job, which multiprocessing sees as a Popen
interpreter         one child process and its channel
listener            the thread that reads every channel and runs the timers
warm_interpreters   picks among the pools: warm_pool, fork_pool and reuse_pool
baseline_manager    the baseline of library state, which reference_interpreter supplies
cell_output         shows children's output in the notebook
queue_patch         makes queues and pipes use our pickler

A rank that has DataLoader workers is both a child and a parent. This file must import nothing,
since `%load_ext` loads queue_patch alone.
"""
