"""The foundations that every other package uses. Nothing here imports another package of ours.

Start with `this_process` (the state of the interpreter), `errors` (exceptions and notices) and
`patches` (reversible monkeypatching). `objects/` inspects objects and code without running them.
`system/` hides the operating system, and `torch_private` hides torch's private names.
"""
