version: 1
model: target
dtype: float32
max_tokens: 20
stop:
- '@@'
