# H-Spec for SmolLM2-135M, as measured in docs/performance.md. With more time, raise max_rows.
version: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct

max_rows: 1040
length: 384
response_tokens: 256
held_out: 40

epochs: 1
batch_size: 1
learning_rate: 1.2e-3
dtype: float32  # faster on a CPU that has no bfloat16 instructions
evaluate_every: 250

anchors: 96
vocabulary: 6144
cross_entropy: 0.5
mlp_size: 1024
pattern: mamba attention mlp mamba attention mlp
mamba_heads: 8
mamba_groups: 2
markov_rank: 128
