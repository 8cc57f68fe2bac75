"""Files, descriptors, connections, locks and threads."""

from .idiom import FILES, Idiom

_LINES = (("$tag.txt", "".join(f"line {number}\n" for number in range(200))),)


def _handle(name, source, changes=(), **more):
    return Idiom(name, source, changes, may_retire=True, weight=0.7, **more)


IDIOMS = [
    _handle(
        "descriptor",
        """
        _descriptors = {}
        def observe():
            if "$tag.txt" not in _descriptors:
                _descriptors["$tag.txt"] = os.open("$tag.txt", os.O_RDONLY)
            return os.pread(_descriptors["$tag.txt"], 6, 7)
        """,
        files=_LINES,
    ),
    _handle(
        "descriptor_on_the_dataset",
        "def observe(held): return os.pread(held, 6, 7)",
        held="os.open('$tag.txt', os.O_RDONLY)",
        files=_LINES,
    ),
    _handle(
        "file_at_first_use",
        """
        _file, offset = None, 0
        def observe():
            global _file
            if _file is None:
                _file = open("$tag.txt", "rb")
            _file.seek(offset)
            return _file.read(6)
        """,
        ("offset = $number",),
        files=_LINES,
    ),
    _handle(
        "file_at_import",
        """
        source = open("$tag.txt")
        def observe(): return source.readline()
        """,
        ("source.readline()", "source.seek($number)"),
        files=_LINES,
    ),
    _handle(
        "file_on_the_dataset",
        "def observe(held): return held.readline()",
        ("held.readline()", "held.seek($number)"),
        held="open('$tag.txt')",
        files=_LINES,
    ),
    _handle(
        "mapped_file",
        """
        _map = None
        def observe():
            global _map
            if _map is None:
                with open("$tag.txt", "rb") as file:
                    _map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            return _map[7:13]
        """,
        files=_LINES,
    ),
    _handle(
        "database",
        """
        def connect(number):
            made = sqlite3.connect(":memory:")
            made.executescript(f"create table t(x); insert into t values ({number})")
            return made
        connection = connect(1)
        def observe(): return connection.execute("select x from t").fetchall()
        """,
        (
            "connection = connect($number)",
            "connection.executescript('insert into t values ($number)')",
        ),
    ),
    _handle(
        "address",
        """
        _buffer = ctypes.create_string_buffer(b"abc")
        _address = ctypes.addressof(_buffer)
        def observe(): return _address == ctypes.addressof(_buffer), _buffer.value
        """,
        ("_buffer.value = b'$number'",),
    ),
    _handle(
        "locked_settings",
        """
        class Store:
            def __init__(self, size): self.lock, self.size = threading.RLock(), size
        store = Store($default)
        def observe():
            with store.lock:
                return store.size
        """,
        ("store.size = $value", "store = Store($value)"),
    ),
    _handle(
        "executor_by_pid",
        """
        _pool = _owner = None
        factor = $default
        def observe():
            global _pool, _owner
            if _owner != os.getpid():
                _pool, _owner = concurrent.futures.ThreadPoolExecutor(1), os.getpid()
            return _pool.submit(lambda: factor).result(20)
        """,
        ("factor = $value",),
    ),
    _handle(
        "client_with_a_thread",
        """
        class Client:
            thread, timeout = None, $default
            def ensure_running(self):
                if self.thread is None or not self.thread.is_alive():
                    self.thread = threading.Thread(target=threading.Event().wait, daemon=True)
                    self.thread.start()
        client = Client()
        def observe():
            client.ensure_running()
            return client.timeout
        """,
        ("client.timeout = $value",),
        places=FILES,  # in a cell, the thread is a placeholder, and a real loader falls back
    ),
    _handle(
        "settings_beside_a_generator",
        """
        def _ones():
            while True: yield 1
        class Source:
            shared, _size = {"ones": _ones(), "size": $default}, $default
        steps, options = [_ones(), $default], {"ones": _ones(), "old": $default}
        def observe():
            ones = next(steps[0]), next(options["ones"]), next(Source.shared["ones"])
            return ones, steps[1:], [*options], Source.shared["size"], Source._size
        """,
        (
            "steps.append($value)",
            "options.pop('old', None)",
            "Source.shared['size'] = $value",
            "Source._size = $value",
        ),
        places=FILES,
    ),
    _handle(
        "scratch_folder",
        """
        _folder = None
        def put(text):
            global _folder
            _folder = _folder or tempfile.mkdtemp(dir=".")
            pathlib.Path(_folder, "note").write_text(text)
        def observe(): return _folder and pathlib.Path(_folder, "note").read_text()
        """,
        cell_changes=("put('$number')",),
    ),
]
