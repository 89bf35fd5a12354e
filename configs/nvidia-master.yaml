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
      chat-template-kwargs: { enable_thinking: false }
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
      chat-template-kwargs: { enable_thinking: false }
      reward: math
      steps: 24
      time-limit: 30m
      search-space:
      - { gpus: 1, logp: [native, fused] }

qwen3-bf16-h100-dynamo-vllm:
  image: vllm/vllm-openai:v0.26.0  # the overlay brings Dynamo
  model: Qwen/Qwen3-1.7B
  model-prefix: qwen3
  runner: h100
  precision: bf16
  framework: dynamo-vllm
  multinode: false
  scenarios:
    rl:
    - name: gsm8k
      data: *gsm8k
      chat-template-kwargs: { enable_thinking: false }
      reward: math
      steps: 100
      prompts-per-step: 16
      samples-per-prompt: 8
      max-response-len: 2048
      lr: 3e-6
      time-limit: 2h
      rollout: { gpu-memory-utilization: 0.85 }
      search-space:  # Dynamo's workers cannot take turns with the trainer, so they have GPUs of their own
      - { gpus: 4, rollout-gpus: 2 }

qwen3moe-bf16-h100-vllm:
  image: vllm/vllm-openai:v0.26.0
  model: Qwen/Qwen3-30B-A3B
  model-prefix: qwen3moe
  runner: h100
  precision: bf16
  framework: vllm
  multinode: false
  scenarios:
    rl:
    - name: pregate
      data: *gsm8k
      chat-template-kwargs: { enable_thinking: false }
      reward: math
      steps: 24
      prompts-per-step: 2
      samples-per-prompt: 2
      global-batch-size: 4
      max-tokens-per-gpu: 4096
      max-response-len: 1024
      recompute: true
      grad-dtype: bf16
      optimizer: cpu-adam
      save-interval: 0
      time-limit: 2h
      rollout: { gpu-memory-utilization: 0.5, enforce-eager: true }
      search-space:
      - { gpus: 2, tp: 2, ep: 2, cp: 1, rollout-tp: 2, logp: [native, fused] }
      gate: &kernel-gate { kind: kernel, baseline: { logp: native }, candidate: { logp: fused } }
    - name: promotion
      after: pregate  # waits in the queue, and runs only if that gate passes
      data: *gsm8k
      chat-template-kwargs: { enable_thinking: true }  # 8,192 tokens give it room
      reward: math
      steps: 24
      prompts-per-step: 32
      samples-per-prompt: 8
      max-tokens-per-gpu: 20480
      max-response-len: 8192
      recompute: true
      optimizer: cpu-adam
      save-interval: 8
      time-limit: 4h
      rollout: { gpu-memory-utilization: 0.7 }
      search-space:  # two engines of 4 GPUs: one of 8 would store each of the 4 KV heads twice
      - { gpus: 8, tp: 4, ep: 8, rollout-tp: 4, logp: [native, fused] }
      gate: *kernel-gate

qwen2.5-bf16-h100-vllm-routing:
  image: vllm/vllm-openai:v0.26.0
  model: Qwen/Qwen2.5-1.5B-Instruct
  model-prefix: qwen2.5
  runner: h100
  precision: bf16
  framework: vllm
  multinode: false
  scenarios:
    replay:
    - name: routers
      model-revision: 989aa7980e4cf806f80c7fef2b1adb7bc71aa306
      data: { path: openai/gsm8k, subset: main, split: test, prompt-key: question, answer-key: answer }
      reward: math
      sessions: 256
      rows-per-session: 4
      max-response-len: 512
      conc: 64
      time-limit: 30m
      search-space:
      - { engines: 8, repeat: [0, 1], router: [direct, cache_aware, consistent_hash] }
      gate: { kind: paired, baseline: { router: direct }, candidate: { router: [cache_aware, consistent_hash] } }
