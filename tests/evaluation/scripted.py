"""A model that says given texts, so that an evaluation's scores can be checked from the command line."""

import itertools
import json

import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, decoders, models

from tests.tiny import CHARACTERS, write_checkpoint

VOCABULARY, WIDTH, END = 512, 64, "</s>"


def cue(index):
    """A character after which the model says its script of that number."""
    return chr(0xE000 + index)


def write_scripted(folder, scripts, special=()):
    """In a script, each token follows the one before, and all else ends the text. Their ids begin at 64."""
    write_checkpoint(
        folder, vocab_size=VOCABULARY, num_hidden_layers=1, max_position_embeddings=512, eos_token_id=0
    )
    tokens = dict.fromkeys([END, "<s>", *CHARACTERS, *itertools.chain(*scripts)])
    ids = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(ids, merges=[], unk_token="?"))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens([END, "<s>", *special])
    tokenizer.save(str(folder / "tokenizer.json"))

    # The layers add nothing, so a logit is the cosine between the last token and the head's row.
    directions = np.random.RandomState(0).standard_normal((VOCABULARY, WIDTH - 1))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    head = np.zeros((VOCABULARY, WIDTH), np.float32)
    head[ids[END], -1] = 0.8
    for before, after in {pair for script in scripts for pair in itertools.pairwise(script)}:
        head[ids[after], :-1] += directions[ids[before]]
    tensors = {name: 0 * each for name, each in load_file(folder / "model.safetensors").items()}
    tensors["model.embed_tokens.weight"] = np.c_[directions, np.ones(VOCABULARY)].astype(np.float32)
    tensors |= {"model.norm.weight": np.ones(WIDTH, np.float32), "lm_head.weight": head}
    save_file(tensors, folder / "model.safetensors")
    return folder


def write_rows(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def results(folder):
    lines = (line for path in sorted(folder.glob("results*")) for line in path.read_text().splitlines())
    return [json.loads(line) for line in lines if line.endswith("]}")]


def requests(folder, method="plain"):
    trials = (trial for record in results(folder) for trial in record["trials"] if trial["method"] == method)
    return [request for trial in trials for request in trial["requests"]]
