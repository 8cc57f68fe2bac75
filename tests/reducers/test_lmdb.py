import lmdb

import nbsafeloader


def test_a_transaction_is_read_only_in_a_tested_release(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # on Windows, lmdb opens no path with non-ASCII letters
    with lmdb.open("store", map_size=2**20) as store, store.begin() as reader:
        assert nbsafeloader.check(reader).ok
        monkeypatch.setattr(lmdb, "__version__", "9.0.0")
        (problem,) = nbsafeloader.check(reader).problems
        assert "lmdb 9.0.0" in problem.reason and "begin()" in problem.fix
        assert nbsafeloader.check(store).ok
