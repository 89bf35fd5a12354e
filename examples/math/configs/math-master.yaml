# yaml-language-server: $schema=schemas/master.json

smollm2-bf16-cpu-vllm-math:
  image: vllm/vllm-openai:v0.26.0
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  model-prefix: smollm2
  runner: cpu
  precision: bf16
  framework: vllm
  multinode: false
  scenarios:
    rl:
    - name: arithmetic
      data: &arithmetic
        system-prompt: Be brief.
        mix:
        - { name: sums, path: data/sums.jsonl, weight: 2 }
        - { name: stories, path: data/stories.jsonl }
      eval:
        sets: &held-out  # the rows whose `split` is `test`
          sums: { data: { path: data/sums.jsonl } }
          stories: { data: { path: data/stories.jsonl } }
        max-prompts: 16
        samples-per-prompt: 4
        pass-at: [1, 4]
      reward: math
      steps: 10
      prompts-per-step: 3
      samples-per-prompt: 8
      max-prompt-len: 64
      max-response-len: 32
      temperature: 0.7
      lr: 2e-5
      rollout: { engine: embedded }
      search-space:
      - { seed: 0 }

smollm2-bf16-gpu-vllm-math:
  image: vllm/vllm-openai:v0.26.0
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  model-prefix: smollm2
  runner: gpu
  precision: bf16
  framework: vllm
  multinode: false
  scenarios:
    rl:
    - name: arithmetic
      data: *arithmetic
      eval: { sets: *held-out, samples-per-prompt: 8, pass-at: [1, 8], interval: 5 }
      reward: math
      steps: 40
      prompts-per-step: 32
      samples-per-prompt: 8
      max-prompt-len: 64
      max-response-len: 64
      max-tokens-per-gpu: 16384
      temperature: 0.7
      lr: 2e-5
      time-limit: 20m
      rollout: { gpu-memory-utilization: 0.1, extra-args: [--kv-cache-memory-bytes, 4G] }
      search-space:
      - { gpus: 1, seed: 0 }

qwen3-bf16-h100-vllm-math:
  image: vllm/vllm-openai:v0.26.0
  model: Qwen/Qwen3-4B
  model-prefix: qwen3
  runner: h100
  precision: bf16
  framework: vllm
  multinode: false
  scenarios:
    rl:
    - name: thinking
      data:
        system-prompt: 'Put your final answer in \boxed{}.'
        mix:
        - { name: number-theory, path: data/number-theory.jsonl }
        - { name: counting, path: data/counting.jsonl }
      chat-template-kwargs: { enable_thinking: true }
      eval:
        sets:
          number-theory: { data: { path: data/number-theory.jsonl } }
          counting: { data: { path: data/counting.jsonl } }
        reward: math
        samples-per-prompt: 8
        pass-at: [1, 8]
        temperature: 0.6
        top-p: 0.95
        interval: 12
      rewards: { math: 1, length-penalty: 0.5 }  # thinking that never ends has no answer, so teach it to end in time
      epochs: 1
      prompts-per-step: 32
      samples-per-prompt: 8
      max-prompt-len: 128
      max-response-len: 8192
      max-tokens-per-gpu: 16384
      lr: 2e-6
      recompute: true
      time-limit: 3h
      search-space:
      - { gpus: 4, tp: 2, seed: 0 }
