# A first memory adaptor, in minutes on a CPU. Give it long text.
version: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct

length: 1024
held_out: 3

steps: 40
batch_size: 1
optimizer: adamw
learning_rate: 1e-3
dtype: float32  # faster on a CPU that has no bfloat16 instructions
evaluate_every: 20
recompute: false
