# An adaptor for Qwen3-0.6B, which drafts for any larger Qwen3. All of it but the sinks, the window and the ratio
# (arXiv:2608.30252) is our choice, and it has never been run. Give it long text, and questions and summaries over it.
version: 1
model: Qwen/Qwen3-0.6B

length: 8192
responses: keep

steps: 4000
batch_size: 32
optimizer: adamw
learning_rate: 1e-4
evaluate_every: 200

loss: distill
sinks: 128
window: 128
ratio: 4
