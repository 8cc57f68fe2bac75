"""check() tries a value without starting a process. compare() tries a loader in real workers."""
