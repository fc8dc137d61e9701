# hspec-quick.yaml's baseline: the same training, and about as many weights in its layers.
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
mlp_size: 1536
depth: 2
