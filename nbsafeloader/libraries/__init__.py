"""Gives children what the notebook has changed in installed libraries, as a fork would.

A spawned child imports each library afresh, so `PIL.Image.MAX_IMAGE_PIXELS = None` would be lost.

1. Baseline. The reference interpreter imports the notebook's libraries, runs nothing else, and
   records a *fingerprint* of each value in them (`baseline`, `fingerprints`, `checksums`).
2. Diff. At each start the parent compares its libraries with the baseline (`differ`,
   `diff_entries`). After the first time, it reads only what `change_detector` reports.
3. Patch. The parent chooses which entries of the diff to send, and pickles them (`patch_builder`,
   `send_rules`, `init_flags`). `state_capture` adds what no diff can see (`native_settings`,
   `logging_state`, `source_assignments`).
4. Apply. The child patches each library as soon as it has imported it (`patch_applier`).
5. Undo. A reused interpreter restores its libraries after each job (`restorer`).

`library_modules` says which modules take part, `raw_access` reads and writes their objects, and
`process_state` sends the environment and the working folder. Start reading at `state_capture`.

Throughout, the *parts* of an object are the attributes and items that it holds directly, and that
object is their *owner*. This package may import `reducers`, `pickling`, `memory` and `base`.
"""
