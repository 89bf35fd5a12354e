# yaml-language-server: $schema=configs/schemas/changelog.json
# What changed in the master configs, oldest first. `rollcall changelog add` appends an entry.

- config-keys:
    - smollm2-bf16-cpu-vllm
    - smollm2-bf16-gpu-vllm
    - qwen3-bf16-h100-vllm
    - qwen3-bf16-h100-vllm-0.6b
    - qwen3-bf16-mi300x-vllm
  description:
    - "Add the two demo entries, and dense Qwen3 on GSM8K for one GPU"
  pr-link: TBD  # rollcall: allow changelog -- committed without a pull request

- config-keys:
    - smollm2-bf16-cpu-vllm
    - smollm2-bf16-gpu-vllm
  description:
    - "Train the demo on sums of two digits with the math reward, for 16 steps"
  pr-link: TBD  # rollcall: allow changelog -- committed without a pull request

- config-keys:
    - smollm2-bf16-gpu-vllm-gsm8k
  description:
    - "Add SmolLM2 on GSM8K for one local GPU"
  pr-link: TBD  # rollcall: allow changelog -- committed without a pull request

- config-keys:
    - smollm2-bf16-gpu-vllm-gsm8k
    - qwen3moe-bf16-h100-vllm
  description:
    - "Add Qwen3-30B-A3B's pre-gate and promotion; judge the kernel on GSM8K with SmolLM2-360M"
  pr-link: TBD  # rollcall: allow changelog -- committed without a pull request

- config-keys:
    - smollm2-bf16-gpu-vllm-gsm8k
  description:
    - "Take 24 prompts of 6 samples a step on GSM8K"
  pr-link: TBD  # rollcall: allow changelog -- committed without a pull request

- config-keys:
    - smollm2-bf16-gpu-vllm-gsm8k
  description:
    - "Give vLLM a tenth of the GPU on GSM8K"
  pr-link: TBD  # rollcall: allow changelog -- committed without a pull request

- config-keys:
    - qwen3moe-bf16-h100-vllm
  description:
    - "Recompute activations in the pre-gate, which otherwise fills the GPUs to 99%"
  pr-link: TBD  # rollcall: allow changelog -- committed without a pull request

- config-keys:
    - smollm2-bf16-gpu-vllm-serving
    - smollm2-bf16-gpu-vllm-routing
    - qwen2.5-bf16-h100-vllm-routing
  description:
    - "Add the three routing arms, for H100s and for one local GPU, and a small concurrency sweep"
  pr-link: TBD  # rollcall: allow changelog -- committed without a pull request

- config-keys:
    - smollm2-bf16-gpu-vllm-learning
  description:
    - "Add a longer GSM8K run of SmolLM2-360M that is scored before and after"
  pr-link: TBD  # rollcall: allow changelog -- committed without a pull request

- config-keys:
    - smollm2-bf16-gpu-vllm-learning
  description:
    - "Train the GSM8K learning run for 150 steps, at three learning rates"
  pr-link: TBD  # rollcall: allow changelog -- committed without a pull request

- config-keys:
    - qwen3-bf16-h100-vllm
    - qwen3-bf16-h100-vllm-0.6b
    - qwen3moe-bf16-h100-vllm
    - qwen3-bf16-mi300x-vllm
  description:
    - "Turn Qwen3's thinking off where responses are too short for it, since thinking that never ends earns nothing"
  pr-link: TBD  # rollcall: allow changelog -- committed without a pull request

- config-keys:
    - smollm2-bf16-gpu-vllm-learning
  description:
    - "Train the GSM8K learning run with three seeds of 100 steps, since a gain is judged over seeds"
  pr-link: TBD  # rollcall: allow changelog -- committed without a pull request

- config-keys:
    - smollm2-bf16-gpu-vllm-tools
  description:
    - "Add a tool-calling task for SmolLM2-360M that is scored before and after"
  pr-link: TBD  # rollcall: allow changelog -- committed without a pull request

- config-keys:
    - qwen3-bf16-h100-dynamo-vllm
    - qwen3moe-bf16-h100-vllm
  description:
    - "Run the promotion's rollouts on two engines of four GPUs, and add an entry for Dynamo"
  pr-link: TBD  # rollcall: allow changelog -- committed without a pull request

- config-keys:
    - qwen2.5-bf16-h100-vllm-dapo
    - qwen2.5-bf16-h100-vllm-dapo-7b
    - qwen2.5-bf16-h100-vllm-dr-grpo
    - qwen2.5-bf16-h100-vllm-gspo
  description:
    - "Add DAPO, Dr. GRPO and GSPO with the settings of their published scripts"
  pr-link: TBD  # rollcall: allow changelog -- committed without a pull request

- config-keys:
    - smollm2-bf16-gpu-vllm-distill
  description:
    - "Add on-policy distillation of SmolLM2-1.7B into SmolLM2-135M"
  pr-link: TBD  # rollcall: allow changelog -- committed without a pull request

- config-keys:
    - smollm2-bf16-cpu-vllm-gate
  description:
    - "Add a gate that runs without a GPU: two learning rates, over three seeds"
  pr-link: TBD  # rollcall: allow changelog -- committed without a pull request

- config-keys:
    - qwen3-bf16-h100-vllm-lora
  description:
    - "Add Qwen3-8B with LoRA, beside vLLM on one GPU"
  pr-link: TBD  # rollcall: allow changelog -- committed without a pull request

- config-keys:
    - qwen3.5-bf16-h100-vllm
  description:
    - "Add Qwen3.5-4B on GSM8K"
  pr-link: TBD  # rollcall: allow changelog -- committed without a pull request

- config-keys:
    - smollm2-bf16-cpu-vllm-sft
  description:
    - "Add supervised fine-tuning of SmolLM2-135M, and RL from its model"
  pr-link: TBD  # rollcall: allow changelog -- committed without a pull request
