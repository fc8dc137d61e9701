"""A byte-level tokenizer and a template with tools and reasoning, for a tiny random model."""

import json
import shutil

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

MERGES = [("{", '"'), ('"', ":"), ('"', "}"), ("n", "a"), ("m", "e"), ("na", "me"), ('"', ",")]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
START, END, THINK, END_THINK, CALL, END_CALL = range(256 + len(MERGES), 262 + len(MERGES))
CONFIG = {"vocab_size": 272, "eos_token_id": END, "max_position_embeddings": 1024}
TEMPLATE = (
    "{% if tools %}<s>Answer in <tool_call> tags: {{ tools | tojson }}</s>{% endif %}"
    "{% for each in messages %}<s>{{ each.role[0] }}:{{ each.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>a:{% if enable_thinking is defined %}<think>"
    "{% if not enable_thinking %}</think>{% endif %}{% endif %}{% endif %}"
)


def with_chat_tokenizer(source, folder, template=TEMPLATE):
    """Copies a checkpoint that has `CONFIG`."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES)]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, MERGES))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.add_tokens(TAGS)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template, "eos_token": "</s>"}))
    return folder
