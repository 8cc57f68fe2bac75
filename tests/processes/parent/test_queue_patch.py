import sys
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

from nbsafeloader.processes.parent import queue_patch


def test_the_patch_holds_for_each_thread_and_goes_with_the_last():
    stock, interval = vars(ForkingPickler)["dumps"], sys.getswitchinterval()

    def is_patched(_):
        with queue_patch.patched():
            return vars(ForkingPickler)["dumps"] is not stock

    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as threads:
            assert all(threads.map(is_patched, range(2000)))
    finally:
        sys.setswitchinterval(interval)
    assert vars(ForkingPickler)["dumps"] is stock
