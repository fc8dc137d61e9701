# hspec-smollm2.yaml's baseline: the same training, and about as many weights in its layers.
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
mlp_size: 1536
depth: 2
