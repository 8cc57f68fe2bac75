"""A notebook with many libraries, a model, two loaders, ranks and a pool. It holds the cells."""

IMPORTS = """
started = time.perf_counter()
import numpy as np, pandas as pd, matplotlib.pyplot as plt, sklearn.model_selection
import torch, torchvision, lightning, transformers
from transformers import AutoModel, AutoTokenizer
result = {"imports": [time.perf_counter() - started]}
"""
FIRST_EPOCH = """
import measure, training
context = measure.context_for(contender, training.LIBRARIES)
train, valid = training.new_loader(context), training.new_loader(context)
model = training.new_model()
training.fit(model, train)
result["run_all"], result["cpu"] = [time.perf_counter() - started], [measure.cpu_seconds()]
"""
MEMORY = """
result["memory"] = [measure.epoch(train, weigh=True)[2]]
time.sleep(pause / 2)
result["idle_memory"] = [measure.megabytes()]
"""
SAME_CELL = """
loaders = __import__("itertools").cycle([valid, train])
result["same_cell"] = measure.repeat(lambda: training.fit(model, next(loaders)))
"""
NEW_CELL = """
result.setdefault("new_cell", []).append(measure.seconds(lambda: training.fit(model, train)))
"""
FOLDS = """
fold = lambda: training.fit(training.new_model(), training.new_loader(context))
result["fold"] = measure.repeat(fold)
"""
RANKS_AND_POOL = """
for name, run in [("ranks", training.run_ranks), ("pool", training.run_pool)]:
    run(context)
    time.sleep(pause)
    result[name] = [measure.seconds(lambda: run(context))]
"""
LAUNCHES = """
import measure, training
context, result = measure.context_for(contender, training.LIBRARIES), {}
for name in ("first", "second"):
    time.sleep(pause * (name == "second"))
    result[name] = [measure.seconds(lambda: training.run_ranks(context, training.train_rank))]
"""
RUN_ALL = [IMPORTS, FIRST_EPOCH, MEMORY]
CELLS = [IMPORTS, FIRST_EPOCH, SAME_CELL, *[NEW_CELL] * 3, FOLDS, RANKS_AND_POOL]
