# ASPIRE (arXiv:2609.17943) and its ablations, at 35K tokens and the largest batch that fits one 94 GB device.
version: 1
model: Qwen/Qwen3-8B
methods:
  - window
  - aspire
  - aspire synchronized=true draft_length=6
  - aspire draft_length=6
  - aspire refresh=false
baseline: window
data: [longbench_v2/data.json]
batch_sizes: [7]
contexts: [35840]
max_tokens: 1024
limit: 42
