from support.fixed_batch import as_batch, make_rows
from verl_ext.integration.engine.batches import with_advantage, with_stubs


def test_a_row_without_an_advantage_becomes_two_masked_tokens():
    rows = make_rows(16, advantages=(1.0, 0.0, 0.0, 0.0, 0.0, -1.0, 0.0, 0.0))
    batch = as_batch(rows)
    stubbed = with_stubs(batch, with_advantage(batch))
    assert stubbed["input_ids"].offsets().diff().tolist() == [12, 2, 2, 2, 2, 14, 2, 2]
    assert [int(mask.sum()) for mask in stubbed["response_mask"].unbind()] == [6, 0, 0, 0, 0, 9, 0, 0]
    assert batch["input_ids"].values().numel() == sum(len(row["input_ids"]) for row in rows)
