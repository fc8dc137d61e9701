# Memory-augmented drafting (arXiv:2608.30252). Train the adaptor first, with configs/memory-llama-3.1.yaml.
version: 1
model: meta-llama/Llama-3.1-70B-Instruct
draft_model: meta-llama/Llama-3.2-3B-Instruct
tensor_parallel: 8
draft_length: 5
methods:
  - window kv_budget=1024
  - draft
  - memory drafter=runs/memory
baseline: draft
data: [longbench/data/gov_report.jsonl, longbench/data/qmsum.jsonl, longbench/data/multi_news.jsonl]
contexts: [8192, 16384, 24576, 32768]
max_tokens: 1024
limit: 20
