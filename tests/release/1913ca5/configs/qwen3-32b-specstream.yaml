# The pair of SpecStream's paper, on two devices.
version: 1
model: Qwen/Qwen3-32B
draft_model: Qwen/Qwen3-0.6B
method: specstream
tensor_parallel: 2
batch_size: 8
max_context: 36864
