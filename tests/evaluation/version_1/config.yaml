version: 1
model: model
methods: [plain]
data: [rows.jsonl, long.jsonl, book.txt]
batch_sizes: [2]
contexts: [64]
max_tokens: 8
stop: [never]
