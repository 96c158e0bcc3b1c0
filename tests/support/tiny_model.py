"""A two-layer model and a task that it learns in a few steps, both made on the spot."""

import itertools
import json

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

ANSWERS = {"red": "1", "blue": "2"}
FILLERS = ["a", "b", "c", "d", "e", "f"]
VOCABULARY = ["<pad>", "<end>", "<unknown>", "user", "assistant", "1", "2", "3", *ANSWERS, *FILLERS]
# Further words, each of which calls a tool in tools.py.
CALLS = {
    name: f'<tool_call>{{"name":"{name}","arguments":{{}}}}</tool_call>'
    for name in ("peek", "fail", "hang", "leave", "absent")
}
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }} {{ message.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


def make_tiny_model(folder, seed=0, width=64, more_words=(), context=256, **sizes):
    vocabulary = [*VOCABULARY, *more_words]
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(vocabulary)}, "<unknown>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<end>", unk_token="<unknown>"
    )
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.save_pretrained(folder)
    config = LlamaConfig(
        vocab_size=len(vocabulary),
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        max_position_embeddings=context,
        initializer_range=0.05,
        pad_token_id=0,
        bos_token_id=None,
        eos_token_id=1,
        **sizes,
    )
    torch.manual_seed(seed)
    LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def make_tiny_task(folder):
    """The last word of a prompt is a colour, and the answer is that colour's number."""
    lead_ins = [words for length in (1, 2) for words in itertools.product(FILLERS, repeat=length)]
    folder.mkdir(parents=True, exist_ok=True)
    for split, chosen in (("val", lead_ins[::3]), ("train", lead_ins[1::3] + lead_ins[2::3])):
        rows = [
            {
                "data_source": "colours",
                "prompt": [{"role": "user", "content": " ".join([*words, colour])}],
                "reward_model": {"style": "rule", "ground_truth": answer},
                "extra_info": {"index": index},
            }
            for index, (words, (colour, answer)) in enumerate(itertools.product(chosen, ANSWERS.items()))
        ]
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder
