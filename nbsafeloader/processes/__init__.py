"""Starting a child, keeping it warm, its channel home, and its end.

in the parent                                  in the child
start: pack a parcel, pick a host  -- job -->  runner: restore state, unpack, run
child: the Popen that users see                uplink, streams: send output and errors
host + listener: read the channel  <---------
warm: keep hosts ready                         fork_server, reuse: stay for the next job
"""
