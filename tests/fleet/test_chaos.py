import pytest

from tests.fleet.chaos import run_chaos
from tests.fleet.chaos_faults import FAULTS


@pytest.mark.slow
def test_a_short_chaos_run_on_the_real_model_changes_no_reply(tmp_path, card):
    outcome = run_chaos(tmp_path, card, jobs=28, faults=len(FAULTS), seed=1, scripted=False)
    assert outcome.is_clean, outcome
    assert outcome.usage["cached_tokens"], outcome
    assert outcome.failovers and outcome.faulted and outcome.weights == 2, outcome


@pytest.mark.slow
def test_nor_does_one_over_three_shards_of_a_cluster(tmp_path, card):
    outcome = run_chaos(
        tmp_path, card, jobs=70, faults=len(FAULTS), seed=1, scripted=True, shards=3
    )
    assert outcome.is_clean and outcome.failovers, outcome
