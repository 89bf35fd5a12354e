# yaml-language-server: $schema=schemas/master.json

smollm2-bf16-cpu-vllm-warehouse:
  image: vllm/vllm-openai:v0.26.0
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  model-prefix: smollm2
  runner: cpu
  precision: bf16
  framework: vllm
  multinode: false
  scenarios:
    rl:
    - name: look-ups
      data: { path: guided.jsonl }
      eval: { data: { path: guided.jsonl }, reward: math }  # the rows whose `split` is `test`
      chat-template: template.jinja  # SmolLM2's own knows no tools
      tools: tools:TOOLS
      tool-calls: { max-rounds: 1 }
      reward: rewards:shaped
      steps: 6
      prompts-per-step: 4
      samples-per-prompt: 4
      max-prompt-len: 384
      max-response-len: 72
      lr: 1e-5
      rollout: { engine: embedded }
      search-space:
      - { seed: 0 }

smollm2-bf16-gpu-vllm-warehouse:
  image: vllm/vllm-openai:v0.26.0
  model: HuggingFaceTB/SmolLM2-360M-Instruct
  model-prefix: smollm2
  runner: gpu
  precision: bf16
  framework: vllm
  multinode: false
  scenarios:
    rl:
    - name: look-ups
      data: { path: train.jsonl }
      eval: { data: { path: test.jsonl }, interval: 2 }
      chat-template: template.jinja
      tools: tools:TOOLS
      tool-calls: { max-rounds: 2 }
      reward: math
      steps: 16
      prompts-per-step: 16
      samples-per-prompt: 16
      max-prompt-len: 192
      max-response-len: 128
      max-tokens-per-gpu: 16384
      lr: 2e-5
      time-limit: 20m
      rollout: { gpu-memory-utilization: 0.1, extra-args: [--kv-cache-memory-bytes, 4G] }
      search-space:
      - { gpus: 1, seed: 0 }

qwen3-bf16-h100-vllm-warehouse:
  image: vllm/vllm-openai:v0.26.0
  model: Qwen/Qwen3-4B
  model-prefix: qwen3
  runner: h100
  precision: bf16
  framework: vllm
  multinode: false
  scenarios:
    rl:
    - name: orders
      data: { path: orders.jsonl, system-prompt: 'Use the tools, and put your final answer in \boxed{}.' }
      chat-template-kwargs: { enable_thinking: false }
      eval:
        data: { path: orders.jsonl }  # the rows whose `split` is `test`
        samples-per-prompt: 4
        pass-at: [1, 4]
        interval: 12
      tools: orders:TOOLS
      tool-calls: { max-rounds: 24 }  # enough for a model that makes one call at a time
      reward: math
      epochs: 2
      prompts-per-step: 16
      samples-per-prompt: 8
      max-prompt-len: 1024
      max-response-len: 3072
      lr: 2e-6
      time-limit: 1h
      search-space:
      - { gpus: 2, tp: 2, seed: 0 }
