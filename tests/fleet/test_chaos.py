from tests.fleet.chaos import FAULTS, run_chaos


def test_a_short_chaos_run_on_the_real_model_changes_no_reply(tmp_path, card):
    outcome = run_chaos(tmp_path, card, jobs=20, faults=len(FAULTS), seed=1, scripted=False)
    assert outcome.is_clean, outcome
    assert outcome.failovers > 0
