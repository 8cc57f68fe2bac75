"""launch(): ranks on this machine, or on Ray."""
