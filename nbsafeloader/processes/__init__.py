"""Start child processes, keep interpreters warm for them, and see each job through to its end.

A *job* is one run of a Process's target in a child interpreter. Each arrow is a Channel, and
protocol.py lists the messages on it.

    PARENT (parent/)                              OTHER PROCESSES (child/)

    Process.start()
      1 BaselineManager ── DescribeModules ─────▶ reference interpreter: imports the same
        diffs libraries ◀─ BaselinePart ───────── libraries cleanly (or the disk cache answers)
      2 build the payload
      3 WarmInterpreters ─ Preload, Fork ───────▶ fork server ── forks ──┐
        picks an interpreter                      reused interpreter ────┤
        (or one is launched cold)                 new interpreter ───────┤
                                                                         ▼
      4 Interpreter.send ─ Job ─────────────────▶ child: runner.run_job takes on the parent's
      5 return a Child as the Popen               state, loads the payload, runs the Process
                                                                         │
    Listener thread ◀───── Output, JobEnded ───── Uplink ◀───────────────┘

Start reading at protocol.py, then parent/start.py and child/runner.py. The modules at this level
serve both sides. `parent` may import `child`, and never the reverse. This package may import
status, spawnable, payload and the packages below those.
"""
