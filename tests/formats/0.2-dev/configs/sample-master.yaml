tiny-fp32-cpu-vllm:
  image: vllm/vllm-openai:v0.26.0
  model: ./model
  model-prefix: tiny
  runner: cpu
  precision: fp32
  framework: vllm
  multinode: false
  scenarios:
    sft:
    - name: taught
      data: { path: prompts.jsonl }
      eval: { data: { path: held-out.jsonl } }
      steps: 2
      prompts-per-step: 2
      max-prompt-len: 32
      max-response-len: 8
      save-interval: 0
      search-space: [{ lr: 1e-2 }]
    rl:
    - name: race
      data: { path: prompts.jsonl }
      eval: { data: { path: held-out.jsonl } }
      reward: rewards:letters
      steps: 3
      prompts-per-step: 2
      samples-per-prompt: 2
      max-prompt-len: 32
      max-response-len: 8
      save-interval: 2
      rollout: { engine: embedded }
      halving: { at: [2] }
      search-space: [{ lr: [1e-2, 5e-2] }]
    - name: next
      from: race
      data: { path: prompts.jsonl }
      reward: rewards:letters
      steps: 7
      prompts-per-step: 2
      samples-per-prompt: 2
      max-prompt-len: 32
      max-response-len: 2
      save-interval: 7
      lora: { rank: 2 }
      rollout: { engine: embedded }
      search-space: [{ lr: 1e-2 }]

tiny-bf16-site-vllm:
  image: vllm/vllm-openai:v0.26.0
  model: ./model
  model-prefix: tiny
  runner: site
  precision: bf16
  framework: vllm
  multinode: false
  scenarios:
    rl:
    - name: queued
      data: { path: prompts.jsonl }
      reward: exact
      prompts-per-step: 2
      max-prompt-len: 32
      max-response-len: 8
      time-limit: 30
      rollout: { engine: embedded }
      search-space: [{ gpus: 1, seed: [0, 1, 2] }]
