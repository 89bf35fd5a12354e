tiny-fp32-cpu-vllm: &tiny
  image: vllm/vllm-openai:v0.26.0
  model: ./model
  model-prefix: tiny
  runner: cpu
  precision: fp32
  framework: vllm
  multinode: false
  scenarios:
    rl:
    - name: letters
      data: { path: prompts.jsonl }
      eval: { data: { path: prompts.jsonl } }
      reward: rewards:letters
      steps: 3
      prompts-per-step: 2
      samples-per-prompt: 2
      max-prompt-len: 32
      max-response-len: 8
      save-interval: 2
      fixed-samples: true
      rollout: { engine: embedded }
      search-space: [{ lr: 1e-2 }]
    replay:
    - { name: replay, data: { path: prompts.jsonl }, reward: exact, search-space: [{ engines: 1 }] }
    fixed-seq-len:
    - { isl: 8, osl: 8, script: measure.sh, search-space: [{ tp: 1, conc-list: [4] }] }

tiny-fp32-boxed-vllm:
  <<: *tiny
  image: 127.0.0.1:43367/team/trainer:v1
  runner: boxed
