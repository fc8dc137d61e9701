# An adaptor for SmolLM2-135M, as measured in docs/performance.md. It needs about 10 GB of memory.
version: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct

length: 2048
reach: 8192
held_out: 2

steps: 64
batch_size: 1
optimizer: adamw
learning_rate: 7e-4
evaluate_every: 16
recompute: false
