"""Processes, queues and managers carry what a cell defines."""

import pytest


@pytest.mark.no_torch
def test_a_process_subclass_and_a_queue_filled_beforehand(notebook):
    notebook.run("""
        class Task:
            def run(self): return Result(FACTOR)
        class Result:
            def __init__(self, value): self.value = value
        class Consumer(mp.Process):
            def run(self): results.put(tasks.get().run())
        FACTOR, tasks, results = 6, mp.Queue(), mp.Queue()
        tasks.put(Task())
        consumer = Consumer(); consumer.start()
        result = results.get(200); consumer.join()
        assert type(result) is Result and result.value == 6 and consumer.exitcode == 0
    """)


def test_managers_hold_notebook_types(notebook):
    notebook.run("""
        from multiprocessing.managers import BaseManager
        class Tally:
            total = 0
            def add(self, n):
                self.total += n * WEIGHT
                return self.total
        class Tallies(BaseManager): pass
        WEIGHT = 2
        Tallies.register("Tally", Tally)
        with Tallies() as manager:
            tally = manager.Tally()
            in_worker(lambda: tally.add(1))
            assert tally.add(2) == 6
        with mp.Manager() as manager:
            shared = manager.dict(first=Tally())
            assert type(shared["first"]) is Tally and shared.keys() == ["first"]
    """)


def test_tensors_passed_to_ranks_stay_shared(notebook):
    notebook.run("""
        passed, model, held = torch.zeros(1), torch.nn.Linear(1, 1), Calls(torch.zeros(1))
        def write(rank, passed, model, held):
            passed += 1; model.bias.data.fill_(7); held.function += 1
        torch.multiprocessing.spawn(write, (passed, model, held))
        assert (passed.item(), model.bias.item(), held.function.item()) == (1, 7, 0)
    """)
