# The drafter is a twelfth of the target, so this pair gains most from speculation.
version: 1
model: HuggingFaceTB/SmolLM2-1.7B-Instruct
draft_model: HuggingFaceTB/SmolLM2-135M-Instruct
method: draft
