# H-Spec's released recipe (arXiv:2609.24197). Its data is 100,000 conversations, 60:40 from Magpie and UltraChat.
# It is sized for devices of 80 GB. The length, the batch and the mask token are our choices.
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
window: 2048
fusion_layers: [1, 9, 17, 25, 34]
kv_layers: [17, 25, 34]
pattern: mamba mlp mamba attention mlp mamba attention mlp mamba attention mlp
mamba_heads: 48
mamba_head_dim: 64
mamba_state: 4
mamba_groups: 4
markov_rank: 256
confidence: 1
