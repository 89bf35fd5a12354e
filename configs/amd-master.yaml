# yaml-language-server: $schema=schemas/master.json
# Rollcall has never run on an AMD GPU: this entry is only checked and planned. It uses the native log-prob path,
# because the Triton kernel is tuned and tested on NVIDIA's.

qwen3-bf16-mi300x-vllm:
  image: vllm/vllm-openai-rocm:v0.27.1  # rollcall: allow image-version -- never run, as said above
  model: Qwen/Qwen3-1.7B
  model-prefix: qwen3
  runner: mi300x
  precision: bf16
  framework: vllm
  multinode: false
  scenarios:
    rl:
    - name: gsm8k
      data: { path: openai/gsm8k, subset: main, split: train, prompt-key: question, answer-key: answer }
      chat-template-kwargs: { enable_thinking: false }
      reward: math
      steps: 100
      prompts-per-step: 16
      samples-per-prompt: 8
      max-response-len: 2048
      logp: native
      time-limit: 2h
      search-space:
      - { gpus: 1 }
