# hspec-quick.yaml's baseline: the same training, and about as many weights in its layers.
version: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct

max_rows: 340
length: 384
response_tokens: 256
responses_file: runs/smollm2-135m-responses.jsonl
writing_batch: 48
held_out: 12

steps: 220
batch_size: 8
micro_batch: 8
cache_bytes: 1GB
optimizer: muon
learning_rate: 1e-3
muon_rate: 6e-3
evaluate_every: 220

block_size: 4
anchors: 32
vocabulary: 4096
cross_entropy: 0.5
fusion_layers: [47%, 83%, 100%]
mlp_size: 896
depth: 2
