"""Parses, hashes and indexes the test model's tokenizer in the fork server, once.

The tests start hundreds of processes, and that would be half of each one's start. The results are
kept by their arguments, so any other model is read as usual. Benchmarks do without this.
"""

import gc
import json
from functools import cache
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from harness import MODEL
from tokenmill import catalog, fingerprint
from tokenmill.grammar import GrammarChecker


@cache
def _fingerprint(config_text, definition):
    return fingerprint.fingerprint(json.loads(config_text), definition)


catalog.Tokenizer = cache(catalog.Tokenizer)
catalog.fingerprint = lambda config, definition: _fingerprint(json.dumps(config), definition)

if isinstance(path := try_to_load_from_cache(MODEL, "model.safetensors"), str):
    GrammarChecker(catalog.open_model(str(Path(path).parent))).prepare()
gc.freeze()
