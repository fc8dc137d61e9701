# DFlash's own recipe (arXiv:2602.06036). It is sized for devices of 80 GB.
# The batch and the mask token are our choices.
version: 1
model: Qwen/Qwen3-8B

length: 3072
response_tokens: 3072
writing_batch: 64

epochs: 6
batch_size: 8
learning_rate: 6e-4
warmup: 0.04
evaluate_every: 2000

block_size: 16
anchors: 512
vocabulary: 151936
mask_token: 151669
cross_entropy: 1
decay: 7
fusion_layers: [2, 10, 18, 26, 34]
depth: 5
