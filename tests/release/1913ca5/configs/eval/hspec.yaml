# H-Spec (arXiv:2609.24197) against DFlash under load. Train both first, with configs/*-qwen3-8b.yaml.
version: 1
model: Qwen/Qwen3-8B
methods:
  - hspec drafter=runs/hspec
  - dflash drafter=runs/dflash
data: [gsm8k/test.jsonl, spec_bench/question.jsonl]
batch_sizes: [1, 8, 16, 32, 64, 128]
max_tokens: 1024
limit: 512
waves: 4
