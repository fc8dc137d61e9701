# A first H-Spec drafter, in minutes on a CPU. Give it prompts.
version: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct

max_rows: 200
length: 384
response_tokens: 256
held_out: 12

steps: 240
batch_size: 1
learning_rate: 1.5e-3
dtype: float32  # faster on a CPU that has no bfloat16 instructions
evaluate_every: 80

anchors: 96
vocabulary: 4096
cross_entropy: 0.5
mlp_size: 1024
pattern: mamba attention mlp mamba attention mlp
mamba_heads: 8
mamba_groups: 2
markov_rank: 128
