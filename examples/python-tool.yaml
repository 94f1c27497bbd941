# Teaches a small model to multiply by running Python, and then to report the result. Runs on a laptop.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: products.jsonl, eval: products-held-out.jsonl, max_prompt_tokens: 96}
environment: {use: python_tool.py:PythonTool, max_turns: 2}
reward: math
steps: 16
batch: {prompts: 4, responses_per_prompt: 8}
max_staleness: 1
generation: {max_new_tokens: 40}
algorithm: {advantages: group}
optimizer: {lr: 1.0e-5}
evaluation: {every_steps: 8}
checkpoint: {every_steps: 16}
lengths: {prompt_mean: 72, response_mean: 28}
