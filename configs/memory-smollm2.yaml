# An adaptor for SmolLM2-135M, as measured in docs/performance.md. Give it questions over long text.
version: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct

length: 4096
reach: 8192
max_rows: 100
held_out: 2
responses: keep
response_tokens: 256

steps: 24
batch_size: 1
optimizer: muon
learning_rate: 7e-4
muon_rate: 3e-3
evaluate_every: 24

loss: distill
sinks: 64
window: 512
ratio: 8
