# The demo: SmolLM2-360M, with its 135M sibling drafting.
version: 1
model: HuggingFaceTB/SmolLM2-360M-Instruct
draft_model: HuggingFaceTB/SmolLM2-135M-Instruct
method: draft
