import signal

import pytest

from nbsafeloader.base import concurrency


def interrupt():
    signal.raise_signal(signal.SIGINT)


def steps_done(*steps):
    done, handler = 0, signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt), concurrency.defer_interrupts():
        for step in steps:
            step()
            done += 1
    assert signal.getsignal(signal.SIGINT) is handler
    return done


def test_an_interrupt_waits_for_the_end():
    assert steps_done(interrupt, int, int) == 3


def test_a_deferred_interrupt_can_be_delivered_early():
    deliver = concurrency.deliver_deferred_interrupt
    assert steps_done(deliver, interrupt, deliver, int) == 2


def test_a_second_interrupt_does_not_wait():
    assert steps_done(interrupt, int, interrupt, int) == 2


def test_an_inner_block_leaves_the_interrupt_to_the_outer():
    def inner():
        with concurrency.defer_interrupts():
            interrupt()

    assert steps_done(inner, int) == 2
