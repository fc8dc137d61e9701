# H-Spec for SmolLM2-135M, as measured in docs/performance.md. With more time, raise max_rows, and cache_bytes with it.
version: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct

max_rows: 1700
length: 384
response_tokens: 256
responses_file: runs/smollm2-135m-responses.jsonl
writing_batch: 48
held_out: 40

epochs: 5
batch_size: 8
micro_batch: 8
cache_bytes: 4GB
optimizer: muon
learning_rate: 1e-3
muon_rate: 6e-3
evaluate_every: 250

block_size: 4
anchors: 32
vocabulary: 6144
cross_entropy: 0.5
fusion_layers: [47%, 83%, 100%]
mlp_size: 1024
pattern: mamba attention mlp mamba attention mlp
kv_layers: [47%, 60%]  # 14 and 18, which hold this model's retrieval heads
mamba_heads: 4
mamba_groups: 2
markov_rank: 128
