# Dustin (arXiv:2606.24957) on four H200s. The paper splits the model by layers, and this by heads.
version: 1
model: Qwen/Qwen2.5-72B-Instruct
draft_model: Qwen/Qwen2.5-0.5B-Instruct
tensor_parallel: 4
methods: [draft, window, dustin]
baseline: draft
data: [pg19/test]
batch_sizes: [8, 16]
contexts: [8192, 16384, 32000]
max_tokens: 256
ignore_eos: true
limit: 32
