"""check(): try a value without starting a process."""
