"""Feeds token ids to a model, as the engine would."""

import numpy as np
import torch

from tokenmill.catalog import open_model
from tokenmill_worker.kernels.batch import Batch
from tokenmill_worker.loading.loader import load_model


def load(folder, **options):
    return load_model(open_model(str(folder)), **{"kv_cache_tokens": 1024} | options)


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, count).tolist()


def make_batch(runs, logit_rows=None, is_short=None):
    """Each run is a sequence's new token ids, the position of the first, and its block table."""
    tables = np.zeros((len(runs), max(len(table) for _, _, table in runs)), np.int32)
    for row, (_, _, table) in zip(tables, runs, strict=True):
        row[: len(table)] = table
    token_ids = [token for tokens, _, _ in runs for token in tokens]
    positions = [start + i for tokens, start, _ in runs for i in range(len(tokens))]
    return Batch(
        token_ids=np.array(token_ids, np.int32),
        positions=np.array(positions, np.int32),
        query_starts=np.cumsum([0] + [len(tokens) for tokens, _, _ in runs], dtype=np.int32),
        block_tables=tables,
        logit_rows=np.array(range(len(token_ids)) if logit_rows is None else logit_rows, np.int32),
        is_short=None if is_short is None else np.array(is_short),
    )


def logits_alone(model, tokens, chunk=None, is_short=False):
    """Every position's logits, from a sequence that runs by itself in chunks."""
    chunk, table = chunk or len(tokens), range(-(-len(tokens) // model.block_size))
    batches = (
        make_batch([(tokens[start : start + chunk], start, table)], is_short=[is_short])
        for start in range(0, len(tokens), chunk)
    )
    return torch.cat([model.forward(batch).clone() for batch in batches])


def generate_greedily(model, prompt, count):
    """The tokens, and the logprobs [count, vocabulary] that they were chosen from."""
    tokens, computed, logprobs = list(prompt), 0, []
    table = range(-(-(len(prompt) + count) // model.block_size))
    for _ in range(count):
        new = tokens[computed:]
        (logits,) = model.forward(make_batch([(new, computed, table)], [len(new) - 1]))
        computed = len(tokens)
        tokens.append(int(logits.argmax()))
        logprobs.append(logits.log_softmax(-1))
    return tokens[len(prompt) :], torch.stack(logprobs)
