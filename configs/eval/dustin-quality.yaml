# Dustin's loss of quality (arXiv:2606.24957), on LongBench, with four H200s.
version: 1
model: Qwen/Qwen2.5-72B-Instruct
draft_model: Qwen/Qwen2.5-0.5B-Instruct
tensor_parallel: 4
methods: [dustin kv_budget=512, dustin kv_budget=128]
data: [longbench/data]
batch_sizes: [8]
contexts: [31500]
waves: 4
