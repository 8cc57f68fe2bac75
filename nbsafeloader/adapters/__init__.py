"""One file for each outside library that needs a hook.

A file may define either or both of:

- `PATCHES`, from a module's name to a function that gets the patch registry once the user has
  imported that module;
- `plan(process, method)`, which returns a `Plan` if it recognises a process that is starting.

Each imports its library only inside its functions. They load with the extension, except for those
in `shim.LARGE_ADAPTERS`, which wait for their libraries.
"""
