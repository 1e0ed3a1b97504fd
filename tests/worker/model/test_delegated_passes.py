import random

from tokenmill_worker.model.delegated_passes import Budget, Costs, Planner, Shape, Span


def spans_of(*sizes):
    """Each size is a sequence's past and its new tokens. Only its last logits are wanted."""
    return [Span(i, past, past + new, past + new - 1) for i, (past, new) in enumerate(sizes)]


def members(passes):
    return sorted(sorted(span.sequence for span in each.spans) for each in passes)


def test_passes_compute_each_token_once_in_order_and_within_the_budget():
    rng = random.Random(0)
    num_cut = num_padded = 0
    for _ in range(300):
        spans = []
        for sequence in range(rng.randint(1, 12)):
            start, count = rng.choice([0, 30, 2000]), rng.choice([1, 1, rng.randint(1, 200)])
            first_logit = start + rng.randint(0, count + 3)
            spans.append(Span(sequence, start, start + count, first_logit))
        fixed, new, gathered, pair, row = costs = [rng.randint(0, n) for n in (99, 99, 9, 2, 99)]
        most, max_padding = rng.choice([3000, 50_000, 10**6]), rng.choice([0, 40, 512])
        reached = [span.start for span in spans]
        passes = Planner(max_padding, Budget(Costs(*costs), most)).plan(spans)
        for each in passes:
            for span in each.spans:
                assert reached[span.sequence] == span.start < span.end
                reached[span.sequence] = span.end
            counts = [span.end - span.start for span in each.spans]
            length = max(span.end for span in each.spans)
            rows = max(1, *(it.end - max(it.start, it.first_logit) for it in each.spans))
            width, count = len({span.sequence for span in each.spans}), max(counts)
            assert each.shape == Shape(width, count, length, rows)
            needed = fixed + width * (
                count * (new + pair * length) + gathered * length + row * rows
            )
            assert needed <= most or counts == [1]
            assert width * count - sum(counts) <= max_padding
            num_padded += len(set(counts)) > 1
        assert reached == [span.end for span in spans]
        num_cut += sum(len(each.spans) for each in passes) > len(spans)
    assert min(num_cut, num_padded) > 30


def test_pieces_are_as_long_as_the_budget_allows():
    planner = Planner(budget=Budget(Costs(0, 0, 0, 1, 0), 100))
    assert [each.shape.new for each in planner.plan(spans_of((0, 20)))] == [10, 6, 4]


def test_without_padding_only_equal_chunks_of_similar_lengths_share_a_pass():
    spans = spans_of((9, 1), (255, 1), (256, 1), (1023, 1), (1024, 1), (0, 7), (0, 8), (50, 8))
    assert members(Planner().plan(spans)) == [[0, 1], [2, 3], [4], [5], [6, 7]]


def test_padding_is_spent_only_where_it_saves_a_pass():
    planner = Planner(max_padding=512)
    assert members(planner.plan(spans_of((0, 100), (40, 1), (900, 1)))) == [[0, 1, 2]]
    assert members(planner.plan(spans_of((0, 100), *[(40, 1)] * 9))) == [[0], [*range(1, 10)]]
    assert members(planner.plan(spans_of((50_000, 1), (40, 1), (900, 1)))) == [[0], [1, 2]]


def test_past_the_padded_length_only_sequences_at_the_same_positions_share_a_pass():
    spans = spans_of((10, 1), (38, 1), (39, 1), (39, 1), (40, 1), (38, 2))
    passes = Planner(512, max_padded_length=39).plan(spans)
    assert members(passes) == [[0, 1], [2, 3], [4], [5]]
