# yaml-language-server: $schema=schemas/master.json
# Small runs on this machine, without Slurm or a container.

smollm2-bf16-cpu-vllm:
  image: vllm/vllm-openai:v0.26.0
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  model-prefix: smollm2
  runner: cpu
  precision: bf16
  framework: vllm
  multinode: false
  scenarios:
    rl:
    - name: demo
      data: { path: configs/data/demo.jsonl, system-prompt: Be brief. }
      reward: math
      steps: 16
      prompts-per-step: 3
      samples-per-prompt: 8
      max-prompt-len: 64
      max-response-len: 12
      lr: 2e-5
      rollout: { engine: embedded }
      search-space:
      - { seed: 0 }

smollm2-bf16-cpu-vllm-gate:
  image: vllm/vllm-openai:v0.26.0
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  model-prefix: smollm2
  runner: cpu
  precision: bf16
  framework: vllm
  multinode: false
  scenarios:
    rl:
    - name: demo
      data: { path: configs/data/demo.jsonl, system-prompt: Be brief. }
      reward: math
      steps: 16
      prompts-per-step: 3
      samples-per-prompt: 8
      max-prompt-len: 64
      max-response-len: 12
      save-interval: 0
      rollout: { engine: embedded }
      search-space:
      - { lr: [2e-6, 2e-5], seed: [0, 1, 2] }
      gate:
        kind: metrics
        baseline: { lr: 2e-6 }
        candidate: { lr: 2e-5 }
        min-steps: 16
        require:
        - { metric: rollout/reward_mean, is: higher, by: 0.05 }

smollm2-bf16-cpu-vllm-sft:
  image: vllm/vllm-openai:v0.26.0
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  model-prefix: smollm2
  runner: cpu
  precision: bf16
  framework: vllm
  multinode: false
  scenarios:
    sft:
    - name: answers
      data: { path: configs/data/demo.jsonl, system-prompt: Be brief. }
      eval: { data: { path: configs/data/demo.jsonl }, max-prompts: 9, trained-problems: drop, interval: 3 }
      epochs: 1
      prompts-per-step: 8
      max-prompt-len: 64
      max-response-len: 12
      lr: 5e-5
      search-space:
      - { seed: 0 }
    rl:
    - name: practice
      from: answers
      data: { path: configs/data/demo.jsonl, system-prompt: Be brief. }
      reward: math
      steps: 4
      prompts-per-step: 3
      samples-per-prompt: 8
      max-prompt-len: 64
      max-response-len: 12
      lr: 2e-6
      rollout: { engine: embedded }
      search-space:
      - { seed: 0 }

smollm2-bf16-gpu-vllm:
  image: vllm/vllm-openai:v0.26.0
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  model-prefix: smollm2
  runner: gpu
  precision: bf16
  framework: vllm
  multinode: false
  scenarios:
    rl:
    - name: demo
      data: { path: configs/data/demo.jsonl, system-prompt: Be brief. }
      reward: math
      steps: 16
      prompts-per-step: 3
      samples-per-prompt: 8
      max-prompt-len: 64
      max-response-len: 12
      lr: 2e-5
      rollout: { enforce-eager: true }
      search-space:
      - { gpus: 1, seed: 0 }

smollm2-bf16-gpu-vllm-distill:
  image: vllm/vllm-openai:v0.26.0
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  model-prefix: smollm2
  runner: gpu
  precision: bf16
  framework: vllm
  multinode: false
  scenarios:
    rl:
    - name: distill
      algorithm: distill
      teacher: HuggingFaceTB/SmolLM2-1.7B-Instruct
      data: { path: openai/gsm8k, subset: main, prompt-key: question }
      steps: 40
      prompts-per-step: 128
      max-prompt-len: 320
      max-response-len: 128
      max-tokens-per-gpu: 16384
      lr: 3e-5
      lr-schedule: { warm-up: 3 }
      rollout: { gpu-memory-utilization: 0.1, enforce-eager: true }
      search-space:
      - { gpus: 1 }

smollm2-bf16-gpu-vllm-gsm8k:
  image: vllm/vllm-openai:v0.26.0
  model: HuggingFaceTB/SmolLM2-360M-Instruct
  model-prefix: smollm2
  runner: gpu
  precision: bf16
  framework: vllm
  multinode: false
  scenarios:
    rl:
    - name: gsm8k
      data: { path: openai/gsm8k, subset: main, prompt-key: question, answer-key: answer }
      reward: math
      steps: 24
      prompts-per-step: 24
      samples-per-prompt: 6
      max-prompt-len: 320
      max-response-len: 256
      max-tokens-per-gpu: 16384
      temperature: 0.7
      lr: 3e-6
      rollout: { gpu-memory-utilization: 0.1, extra-args: [--kv-cache-memory-bytes, 4G] }
      search-space:
      - { gpus: 1, logp: [fused, native] }
      gate: { kind: kernel, baseline: { logp: native }, candidate: { logp: fused } }

smollm2-bf16-gpu-vllm-learning:
  image: vllm/vllm-openai:v0.26.0
  model: HuggingFaceTB/SmolLM2-360M-Instruct
  model-prefix: smollm2
  runner: gpu
  precision: bf16
  framework: vllm
  multinode: false
  scenarios:
    rl:
    - name: learning
      data: { path: openai/gsm8k, subset: main, prompt-key: question, answer-key: answer }
      eval: { data: { path: openai/gsm8k, subset: main }, interval: 25 }
      reward: math
      steps: 100
      prompts-per-step: 64
      samples-per-prompt: 8
      global-batch-size: 256
      max-prompt-len: 320
      max-response-len: 320
      max-tokens-per-gpu: 16384
      temperature: 0.8
      rollout: { gpu-memory-utilization: 0.2, extra-args: [--kv-cache-memory-bytes, 12G] }
      search-space:
      - { gpus: 1, lr: 2e-5, seed: [0, 1, 2] }

smollm2-bf16-gpu-vllm-tools:
  image: vllm/vllm-openai:v0.26.0
  model: HuggingFaceTB/SmolLM2-360M-Instruct
  model-prefix: smollm2
  runner: gpu
  precision: bf16
  framework: vllm
  multinode: false
  scenarios:
    rl:
    - name: warehouse
      data: { path: examples/warehouse/train.jsonl }
      eval: { data: { path: examples/warehouse/test.jsonl }, interval: 5 }
      chat-template: examples/warehouse/template.jinja
      tools: examples.warehouse.tools:TOOLS
      tool-calls: { max-rounds: 2 }
      reward: math
      steps: 30
      prompts-per-step: 16
      samples-per-prompt: 16
      max-prompt-len: 192
      max-response-len: 128
      max-tokens-per-gpu: 16384
      lr: 2e-5
      rollout: { gpu-memory-utilization: 0.1, extra-args: [--kv-cache-memory-bytes, 4G] }
      search-space:
      - { gpus: 1, seed: 0 }

smollm2-bf16-gpu-vllm-serving:
  image: vllm/vllm-openai:v0.26.0
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  model-prefix: smollm2
  runner: gpu
  precision: bf16
  framework: vllm
  multinode: false
  scenarios:
    fixed-seq-len:
    - isl: 256
      osl: 64
      requests-per-conc: 4
      server: &quick-start { enforce-eager: true, gpu-memory-utilization: 0.1, extra-args: [--kv-cache-memory-bytes, 2G] }
      search-space:
      - { tp: 1, conc-list: [1, 8, 64] }

smollm2-bf16-gpu-vllm-routing:
  image: vllm/vllm-openai:v0.26.0
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  model-prefix: smollm2
  runner: gpu
  precision: bf16
  framework: vllm
  multinode: false
  scenarios:
    replay:
    - name: routers
      data: { path: configs/data/demo.jsonl, system-prompt: Be brief. }
      rows-per-session: 4
      max-response-len: 12
      conc: 4
      server: *quick-start
      search-space:  # two engines on one GPU
      - { gpus: 1, engines: 2, router: [direct, cache_aware, consistent_hash] }
      gate: { kind: paired, baseline: { router: direct }, candidate: { router: [cache_aware, consistent_hash] } }
