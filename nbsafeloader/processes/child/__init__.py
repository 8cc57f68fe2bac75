"""The side of a process that we have started. Start reading at entry_point.py, then runner.py.

entry_point         the first code to run, which picks one of the next four
runner              runs one job
fork_server         forks an interpreter for each job (POSIX only)
reuse               runs one job after another, for as long as reuse_checks allows
reference           describes cleanly imported libraries, and runs no job
preloader           imports libraries ahead of a job
job_exit            ends a job as Python's exit would
uplink, streams     the channel to the parent, and the output that goes through it
stack_sampler       tells the status panel where a worker or rank is

Nothing here may import `parent`. Whatever entry_point imports adds to the time of each cold start,
and is loaded in the reference interpreter before the libraries that it describes.
"""
