from types import SimpleNamespace

import pytest
from datasets import Dataset
from omegaconf import OmegaConf

from verl_ext.errors import UsageError
from verl_ext.integration.trainer.sampling import Sampling, check_media

DATA = OmegaConf.create({"train_batch_size": 4, "max_response_length": 5, "max_prompt_length": 7})


def test_ids_sort_in_the_order_of_drawing_and_a_resumed_step_gets_the_same():
    sampling = Sampling(DATA, None)
    drawn = sampling.number_prompts(8, step=9) + sampling.number_prompts(4, step=9)
    sampling.end_step()
    drawn += sampling.number_prompts(4, step=10)
    assert drawn == sorted(set(drawn))
    assert drawn[-4:] == Sampling(DATA, None).number_prompts(4, step=10)


def test_a_step_that_never_fills_its_batch_stops_the_run():
    sampling = Sampling(DATA, max_batches_per_step=2)
    for _ in range(3):
        sampling.number_prompts(4, step=1)
    with pytest.raises(UsageError, match="Step 1 drew 12 prompts"):
        sampling.number_prompts(4, step=1)


def test_each_validation_has_its_own_lengths():
    sampling = Sampling(DATA, None)
    for lengths, mean in (([1, 2], 1.5), ([5], 5)):
        sampling.add_validation(lengths)
        assert sampling.end_validation() == {"val-aux/response_length/mean": mean}


def test_dropped_rows_are_put_down_to_the_limit():
    assert (
        Sampling(DATA, None)
        .describe_dropped(2, "training")
        .startswith("2 training rows dropped: the prompt has more than data.max_prompt_length=7 tokens")
    )


def test_rows_with_pictures_need_a_model_and_an_engine_that_take_them():
    def dataset(*cells):
        return SimpleNamespace(dataframe=Dataset.from_dict({"pictures": cells}), image_key="pictures")

    check_media(dataset([], ["cat.png"]), takes_media=True)
    check_media(dataset([], []), takes_media=False)
    with pytest.raises(UsageError, match="a column 'pictures', and this model or engine reads only text"):
        check_media(dataset([], ["cat.png"]), takes_media=False)
