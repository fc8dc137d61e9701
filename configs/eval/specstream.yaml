# SpecStream (arXiv:2609.33184) on two 80 GB devices, beside resident KV and a full restore.
# At batch 8, long prompts outgrow the devices, so the resident methods' cells are reported as not fitting.
version: 1
model: Qwen/Qwen3-32B
draft_model: Qwen/Qwen3-0.6B
tensor_parallel: 2
methods:
  - draft draft_length=3
  - specstream offload=always
  - specstream offload=always draft_length=3
  - specstream offload=always draft_length=3 full_restore=true overlap=never
baseline: specstream offload=always draft_length=3 full_restore=true overlap=never
data: [gsm8k/test.jsonl, longbench_v2/data.json]
batch_sizes: [2, 8]
contexts: [16384, 32768]
max_tokens: 256
limit: 128
waves: 4
