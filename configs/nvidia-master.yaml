# yaml-language-server: $schema=schemas/master.json
# After an edit, `rollcall changelog add -m "what and why"` records it, and `rollcall plan --changed` lists its jobs.

qwen3-bf16-h100-vllm:
  image: vllm/vllm-openai:v0.26.0
  model: Qwen/Qwen3-1.7B
  model-prefix: qwen3
  runner: h100
  precision: bf16
  framework: vllm
  multinode: false
  scenarios:
    rl:
    - name: gsm8k
      data: &gsm8k { path: openai/gsm8k, subset: main, split: train, prompt-key: question, answer-key: answer }
      reward: math
      steps: 100
      prompts-per-step: 16
      samples-per-prompt: 8
      max-response-len: 2048
      time-limit: 2h
      search-space:  # a list in a row is an axis
      - { gpus: 1, lr: [1e-6, 3e-6] }

qwen3-bf16-h100-vllm-0.6b:
  image: vllm/vllm-openai:v0.26.0
  model: Qwen/Qwen3-0.6B
  model-prefix: qwen3
  runner: h100
  precision: bf16
  framework: vllm
  multinode: false
  scenarios:
    rl:
    - name: logp
      data: *gsm8k
      reward: math
      steps: 24
      time-limit: 30m
      search-space:
      - { gpus: 1, logp: [native, fused] }
