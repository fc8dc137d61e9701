# SparseSpec-L (arXiv:2607.27735): its controller beside fixed lengths, at about 60K tokens, on one 80 GB device.
version: 1
model: meta-llama/Llama-3.1-8B-Instruct
methods:
  - window
  - sparsespec-l
  - sparsespec-l draft_length=4
  - sparsespec-l draft_length=12
  - sparsespec-l draft_length=20
baseline: window
data: [longbench_v2/data.json]
batch_sizes: [1, 2, 4]
contexts: [16384, 61440]
max_tokens: 128
ignore_eos: true
limit: 32
