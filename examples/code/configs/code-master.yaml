# yaml-language-server: $schema=schemas/master.json

smollm2-bf16-cpu-vllm-code:
  image: vllm/vllm-openai:v0.26.0
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  model-prefix: smollm2
  runner: cpu
  precision: bf16
  framework: vllm
  multinode: false
  scenarios:
    rl:
    - name: filters
      data: &filters { path: data/filters.jsonl, answer-key: tests, system-prompt: Reply with only the code. }
      eval:
        data: &held-out { path: data/filters.jsonl }  # the rows whose `split` is `test`
      reward: python-tests
      reward-args: { test_timeout: 2 }
      stop: ["```\n"]  # the end of the code; what a model says after it is not judged
      steps: 8
      prompts-per-step: 4
      samples-per-prompt: 4
      max-prompt-len: 64
      max-response-len: 64
      temperature: 0.7
      lr: 2e-5
      rollout: { engine: embedded }
      search-space:
      - { seed: 0 }

smollm2-bf16-gpu-vllm-code:
  image: vllm/vllm-openai:v0.26.0
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  model-prefix: smollm2
  runner: gpu
  precision: bf16
  framework: vllm
  multinode: false
  scenarios:
    rl:
    - name: filters
      data: *filters
      eval: { data: *held-out, samples-per-prompt: 4, temperature: 0.7, interval: 5 }
      reward: python-tests
      reward-args: { test_timeout: 2 }
      reward-concurrency: 16
      stop: ["```\n"]
      steps: 30
      prompts-per-step: 16
      samples-per-prompt: 8
      max-prompt-len: 64
      max-response-len: 128
      max-tokens-per-gpu: 16384
      temperature: 0.7
      lr: 2e-5
      time-limit: 20m
      rollout: { gpu-memory-utilization: 0.1, extra-args: [--kv-cache-memory-bytes, 4G] }
      search-space:
      - { gpus: 1, seed: 0 }

qwen3-bf16-h100-vllm-code:
  image: vllm/vllm-openai:v0.26.0
  model: Qwen/Qwen3-4B
  model-prefix: qwen3
  runner: h100
  precision: bf16
  framework: vllm
  multinode: false
  scenarios:
    rl:
    - name: pipelines
      data: { path: data/pipelines.jsonl, answer-key: tests }
      chat-template-kwargs: { enable_thinking: false }
      eval: { data: { path: data/pipelines.jsonl }, samples-per-prompt: 8, pass-at: [1, 8], interval: 12 }
      reward: python-tests
      reward-args: { test_timeout: 2 }
      reward-concurrency: 16
      epochs: 3
      prompts-per-step: 16
      samples-per-prompt: 8
      max-prompt-len: 320
      max-response-len: 2048
      lr: 2e-6
      time-limit: 1h
      search-space:
      - { gpus: 2, tp: 2, seed: 0 }
