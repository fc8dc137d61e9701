"""The commands that a release is recorded with, and that every later commit repeats in a copy of its folder."""

from tests.tiny import write_checkpoint

TRAINED = ("hspec", "dflash", "memory")
TRAIN = "train {method} --config {method}.yaml --data prompts.jsonl --out {out}"
CALIBRATE = "calibrate --model target --draft-model small --dtype float32 --out calibration.json"
EVALUATE = "eval --model target --data questions.jsonl --method ngram --batch-size 2 --max-tokens 8 --out {out}"

GENERATE = "generate '1 brook' --config config.yaml --json"
SPARSE = f"{GENERATE} --set calibration=calibration.json --kv-budget 8 --draft-length 3"
USES = {
    "config": f"{GENERATE} --method plain",
    "hspec": f"{GENERATE} --method hspec --drafter drafters/hspec",
    "dflash": f"{GENERATE} --method dflash --drafter drafters/dflash",
    "memory": f"{GENERATE} --method memory --draft-model small --drafter drafters/memory --draft-length 3",
    "heads": f"{SPARSE} --method dustin --draft-model small",
    "refresh_layer": f"{SPARSE} --method aspire --set page_size=2",
}


def write_models(folder):
    """They are seeded, so they are not stored. The drafters and the calibration hold their hashes."""
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 64}
    return [
        write_checkpoint(folder / name, num_hidden_layers=layers, max_position_embeddings=256, **sizes)
        for name, layers in {"target": 2, "small": 1}.items()
    ]
