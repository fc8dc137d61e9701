# hspec-qwen3-8b.yaml's baseline. H-Spec's paper (arXiv:2609.24197) trains every drafter with one recipe, so only the
# network differs. DFlash's own paper (arXiv:2602.06036) has block_size 16, decay 7, cross_entropy 1, length 3072,
# anchors 512, epochs 6 and warmup 0.04. It is sized for devices of 80 GB.
version: 1
model: Qwen/Qwen3-8B

max_rows: 100000
length: 8192
response_tokens: 4096
responses_file: runs/qwen3-8b-responses.jsonl
writing_batch: 64

epochs: 5
batch_size: 8
optimizer: muon
learning_rate: 6e-4
warmup: 0.01
evaluate_every: 2000

block_size: 8
anchors: 3072
vocabulary: 32000
mask_token: 151669
cross_entropy: 0.1
decay: 4
fusion_layers: [1, 9, 17, 25, 34]
depth: 5
