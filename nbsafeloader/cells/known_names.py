"""What dotted names such as `os.cpu_count` tell about the code that uses them.

The names come with their aliases resolved. One that begins with a dot is an attribute of a value.
"""

from __future__ import annotations

import builtins
import re
import sys

from nbsafeloader.cells.contents import NUMERICAL
from nbsafeloader.objects import origins

ENVIRONMENT = re.compile(r"(^|\.)(environb?|getenvb?)(\.|$)")
OTHER_SECRETS = re.compile(
    r"\b(expandvars|dotenv_values|getpass|userdata\.get|get_password|get_secret|get_token)$"
)
MACHINE = re.compile(
    r"""^(platform|psutil|torch\.version)\. | ^(sys\.(platform|modules)|os\.(name|uname))\b
    | ^torch\.(cuda|xpu|mps|accelerator|backends\.\w+)\.(is_|get_|current_|device_count|mem_get)
    | ^accelerate\.Accelerator$
    | (^|\.)(
        (process_)?cpu_count | sched_getaffinity | get_num_threads | is_available | device_count
      | get_rank | get_world_size | gethostname | getfqdn | getuser | getlogin | getcwd | cwd
      | home | expanduser | gettempdir | which | disk_usage | find_spec
      | exists | is_?dir | is_?file
    )$""",
    re.VERBOSE,
)
FILES = re.compile(r"(^|\.)(open|load\w*|read\w*|r?glob|listdir|iterdir|scandir|walk)$")
_CHANCE = re.compile(r"(^|\.)(rand\w*|secrets|uuid\d?|choices?|sample|normal|uniform)(\.|$)")
_HARMLESS_TORCH = re.compile(r"torch\.(device|b?float\d*|half|cuda\.set_device)$")
_HARMLESS_CALLS = re.compile(
    r"""(os\.path|posixpath|ntpath|genericpath|pathlib|glob|json|tomllib|configparser|argparse|base64
      | _?hashlib|math|re|string|functools|itertools|operator|collections|dataclasses|types
      | typing|copy|datetime|urllib\.parse|logging|warnings|importlib|ast|_?io|yaml|toml|dotenv
      | numpy)\.
    | (os|posix|nt)\.(makedirs|mkdir|listdir|scandir|walk|fspath)$
    | time\.(time|strftime)$
    | torch\.(device|tensor|as_tensor|zeros|ones|full|arange|eye|Size|cuda\.set_device)$""",
    re.VERBOSE,
)
_ACTIONS = re.compile(
    r"(^|\.)(write\w*|save\w*|dump|to_(csv|json|pickle|parquet)|unlink|rmdir|rename|fit|train|run"
    r"|upload\w*|download\w*|push\w*|post|execute|input|exec)$"
)


def is_work(dotted: str, is_in_a_function: bool) -> bool:
    """Whether code that mentions it draws random numbers, or is a numerical function."""
    is_numerical = origins.within(dotted, NUMERICAL) and not _HARMLESS_TORCH.match(dotted)
    return bool(_CHANCE.search(dotted)) or (is_in_a_function and is_numerical)


def is_harmless_call(dotted: str) -> bool:
    """Whether an import may make this call. Of a library's, only those known to be so are."""
    if _ACTIONS.search(dotted):
        return False
    package, *rest = dotted.split(".")
    if package in ("", "builtins") or _HARMLESS_CALLS.match(dotted):
        return True
    if not rest:
        return hasattr(builtins, package)
    if package in sys.stdlib_module_names or origins.within(package, NUMERICAL):
        return False
    return any(part[:1].isupper() for part in rest)  # it builds a config, a client or a tokenizer
