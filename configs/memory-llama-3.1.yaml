# The 3B drafter for Llama-3.1 of arXiv:2608.30252, which trains on 2B tokens of RedPajama and then on LongAlpaca
# and BookSum. This is one run over whatever mix it is given. The optimiser's settings are our choices.
version: 1
model: meta-llama/Llama-3.2-3B-Instruct

length: 8192
responses: keep

steps: 7600
batch_size: 32
optimizer: adamw
learning_rate: 5e-5
evaluate_every: 200

sinks: 128
window: 128
ratio: 4
