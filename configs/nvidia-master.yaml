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

qwen3-bf16-h100-vllm-lora:
  image: vllm/vllm-openai:v0.26.0
  model: Qwen/Qwen3-8B
  model-prefix: qwen3
  runner: h100
  precision: bf16
  framework: vllm
  multinode: false
  scenarios:
    rl:
    - name: gsm8k
      data: *gsm8k
      chat-template-kwargs: { enable_thinking: false }
      reward: math
      lora: { rank: 16, alpha: 32 }
      lr: 2e-5  # about ten times that of full tuning
      steps: 100
      prompts-per-step: 16
      samples-per-prompt: 8
      max-response-len: 2048
      max-tokens-per-gpu: 3072  # so that vLLM and the trainer both stay on the GPU, without `recompute`
      time-limit: 3h
      rollout: { gpu-memory-utilization: 0.4 }
      search-space:
      - { gpus: 1 }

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

qwen3.5-bf16-h100-vllm:
  image: vllm/vllm-openai:v0.26.0
  model: Qwen/Qwen3.5-4B
  model-prefix: qwen3.5
  runner: h100
  precision: bf16
  framework: vllm
  multinode: false
  scenarios:
    rl:
    - name: gsm8k
      data: *gsm8k
      chat-template-kwargs: { enable_thinking: false }
      reward: math
      steps: 100
      prompts-per-step: 32
      samples-per-prompt: 8
      max-response-len: 2048
      lr: 1e-6
      recompute: true
      time-limit: 2h
      search-space:
      - { gpus: 4, tp: 2 }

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

# Published recipes. docs/recipes.md names each one's source, and says where its data comes from.
qwen2.5-bf16-h100-vllm-dapo:
  image: vllm/vllm-openai:v0.26.0
  model: Qwen/Qwen2.5-32B
  model-prefix: qwen2.5
  runner: h100
  precision: bf16
  framework: vllm
  multinode: true
  scenarios:
    rl:
    - name: dapo
      data: { path: BytedTsinghua-SIA/DAPO-Math-17k, answer-key: reward_model.ground_truth }
      rewards: { math: 2, length-penalty: 1 }  # right is 2 above wrong, as with verl's 1 and -1
      reward-args: { answer_mark: "Answer:", overlong_buffer: 4096 }
      epochs: 0.333  # verl's one epoch, in which each step draws three times its prompts
      prompts-per-step: 512
      samples-per-prompt: 16
      global-batch-size: 512
      resample-tied: 29
      resample-on: math
      max-prompt-len: 2048
      max-response-len: 20480
      max-tokens-per-gpu: 22528
      lr: 1e-6
      lr-schedule: { warm-up: 10 }
      weight-decay: 0.1
      clip-low: 0.2
      clip-high: 0.28
      dual-clip: 10
      eval:
        data: &aime { path: BytedTsinghua-SIA/AIME-2024, split: train, answer-key: reward_model.ground_truth }
        reward: math
        temperature: 1
        top-p: 0.7
        interval: 5
      save-interval: 5
      recompute: true
      time-limit: 24h
      rollout: { gpu-memory-utilization: 0.8 }
      search-space:
      - { gpus: 128, tp: 8, rollout-tp: 4 }

qwen2.5-bf16-h100-vllm-dapo-7b:
  image: vllm/vllm-openai:v0.26.0
  model: Qwen/Qwen2.5-Math-7B
  model-prefix: qwen2.5
  runner: h100
  precision: bf16
  framework: vllm
  multinode: true
  scenarios:
    rl:
    - name: dapo
      model-config: { max_position_embeddings: 32768 }
      data: { path: BytedTsinghua-SIA/DAPO-Math-17k, answer-key: reward_model.ground_truth }
      rewards: { math: 2, length-penalty: 1 }
      reward-args: { answer_mark: "Answer:", overlong_buffer: 4096 }
      steps: 200
      prompts-per-step: 512
      samples-per-prompt: 16
      global-batch-size: 512
      max-prompt-len: 2048
      max-response-len: 8192
      max-tokens-per-gpu: 20480
      lr: 1e-6
      lr-schedule: { warm-up: 10 }
      weight-decay: 0.1
      clip-low: 0.2
      clip-high: 0.28
      dual-clip: 10
      eval: { data: *aime, reward: math, temperature: 1, top-p: 0.7, interval: 10 }
      save-interval: 10
      recompute: true
      time-limit: 24h
      rollout: { gpu-memory-utilization: 0.8 }
      search-space:
      - { gpus: 64, tp: 2, rollout-tp: 4 }

qwen2.5-bf16-h100-vllm-dr-grpo:
  image: vllm/vllm-openai:v0.26.0
  model: Qwen/Qwen2.5-Math-1.5B
  model-prefix: qwen2.5
  runner: h100
  precision: bf16
  framework: vllm
  multinode: false
  scenarios:
    rl:
    - name: dr-grpo
      algorithm: dr-grpo
      model-config: { max_position_embeddings: 5120 }  # for the longest held-out prompts
      data:
        path: ~/understand-r1-zero/datasets/train/math_12k
        prompt-key: problem
        system-prompt: 'Please reason step by step, and put your final answer within \boxed{}.'
        long-prompts: drop
      reward: math
      reward-args: { answer_mark: '\boxed', cut_is_wrong: true }
      epochs: 20
      prompts-per-step: 128
      samples-per-prompt: 8
      global-batch-size: 128
      max-prompt-len: 1024
      max-response-len: 3000
      lr: 1e-6
      adam-betas: { first: 0.9, second: 0.95 }
      clip-low: 0.2
      clip-high: 0.2
      eval:
        interval: 16
        max-prompt-len: 2048
        sets:
          aime: { data: { path: ~/understand-r1-zero/datasets/evaluation_suite/aime } }
          amc: { data: { path: ~/understand-r1-zero/datasets/evaluation_suite/amc } }
          math: { data: { path: ~/understand-r1-zero/datasets/evaluation_suite/math } }
          minerva: { data: { path: ~/understand-r1-zero/datasets/evaluation_suite/minerva } }
          olympiad:
            data: { path: ~/understand-r1-zero/datasets/evaluation_suite/olympiad_bench }
            reward: examples.olympiad:boxed
      time-limit: 24h
      rollout: { gpu-memory-utilization: 0.35 }
      search-space:
      - { gpus: 8 }

qwen2.5-bf16-h100-vllm-gspo:
  image: vllm/vllm-openai:v0.26.0
  model: Qwen/Qwen2.5-3B-Instruct
  model-prefix: qwen2.5
  runner: h100
  precision: bf16
  framework: vllm
  multinode: false
  scenarios:
    rl:
    - name: gspo
      algorithm: gspo
      data: { path: ~/data/gsm8k/train.parquet, answer-key: reward_model.ground_truth, long-prompts: drop }
      reward: math
      reward-args: { answer_mark: "####" }
      epochs: 10
      steps: 500
      prompts-per-step: 512
      samples-per-prompt: 16
      global-batch-size: 2048
      max-prompt-len: 2048
      max-response-len: 8192
      max-tokens-per-gpu: 20480
      lr: 1e-6
      lr-schedule: { warm-up: 25 }
      weight-decay: 0.1
      clip-low: 3e-4
      clip-high: 4e-4
      eval:
        data: { path: ~/data/gsm8k/test.parquet }
        temperature: 1
        top-p: 0.7
        interval: 10
        before-training: false
      save-interval: 10
      recompute: true
      time-limit: 24h
      rollout: { gpu-memory-utilization: 0.8 }
      search-space:
      - { gpus: 8 }
