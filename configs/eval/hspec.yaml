# H-Spec (arXiv:2609.24197) against DFlash under load. As in the paper, both draft 7 tokens and have one
# recipe: train them first with configs/*-qwen3-8b.yaml, on the same data.
version: 1
model: Qwen/Qwen3-8B
methods:
  - hspec drafter=runs/hspec draft_length=7
  - dflash drafter=runs/dflash draft_length=7
baseline: dflash
data: [gsm8k/test.jsonl, spec_bench/question.jsonl]
batch_sizes: [1, 8, 16, 32, 64]  # 128 of Spec-Bench's longest prompts do not fit a device of 80 GB.
max_tokens: 1024
limit: 512
waves: 4
