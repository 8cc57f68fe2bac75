"""Starting a child, keeping it warm, its channel home, and its end.

parent/                                               child/
start: pack a payload, pick an interpreter  -- Job --> arrival, runner: unpack, run
child: the Popen that users see                       uplink, streams: output and errors
interpreter, listener: read the channel    <--------- ending: exit handlers, open files
warm: keep interpreters ready                         fork_server, reuse: stay for the next job

The supervisor owns all that is on the left. protocol.py has every message.
"""
