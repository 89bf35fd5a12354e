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
