groups:
- name: rollcall
  rules:
  - alert: RollcallKernelFallback
    expr: rollcall_train_rl_kernel_fallbacks_total > 0
    labels: { severity: warning }
    annotations:
      summary: "{{ $labels.run }} has fallen back to native log-probs {{ $value }} times."
      description: Its log says why. With `logp-strict`, the first fallback fails the job.

  - alert: RollcallStalled
    expr: |
      time() - rollcall_last_step_timestamp_seconds
        > clamp_min(5 * max_over_time(rollcall_perf_step_seconds[1h]), 600)
      or
      (time() - rollcall_start_timestamp_seconds > 3600 unless rollcall_last_step_timestamp_seconds)
    for: 1m
    labels: { severity: critical }
    annotations:
      summary: "{{ $labels.run }} has finished no step for {{ $value | humanizeDuration }}."
      description: That is over 10 minutes and five times its slowest recent step, or over an hour since it started.

  - alert: RollcallTargetDown
    expr: up{job="rollcall"} == 0 or rollcall_engine_up == 0
    for: 5m
    labels: { severity: warning }
    annotations:
      summary: "{{ $labels.instance }} of {{ $labels.run }} does not answer."
      description: Its node is down or out of reach, or the process hangs. See `rollcall status`.

  # The job judges its own symptoms, so these name what `rollcall status` and the report name.
  - alert: RollcallRewardCollapsed
    expr: rollcall_symptom_first_step{symptom="reward-collapsed"} > 0
    labels: { severity: warning }
    annotations:
      summary: "{{ $labels.run }}: reward-collapsed from step {{ $value }}"
      description: "Lower `lr` or raise `kl-coef`. If a checkpoint from before is kept, `from: JOB@STEP` branches there."

  - alert: RollcallNoUpdates
    expr: rollcall_symptom_first_step{symptom="no-updates"} > 0
    labels: { severity: warning }
    annotations:
      summary: "{{ $labels.run }}: no-updates from step {{ $value }}"
      description: "The rewards of each prompt tie. Check the reward, or set `resample-tied`, or change the prompts' difficulty."

  - alert: RollcallRepliesCut
    expr: rollcall_symptom_first_step{symptom="replies-cut"} > 0
    labels: { severity: warning }
    annotations:
      summary: "{{ $labels.run }}: replies-cut from step {{ $value }}"
      description: "Raise `max-response-len`, or see in the samples whether replies loop or never end their turn."

  - alert: RollcallRewardsFailing
    expr: rollcall_symptom_first_step{symptom="rewards-failing"} > 0
    labels: { severity: warning }
    annotations:
      summary: "{{ $labels.run }}: rewards-failing from step {{ $value }}"
      description: "The job's log has the first traceback, and each failed sample has its cause."

  - alert: RollcallLogprobGapGrowing
    expr: rollcall_symptom_first_step{symptom="logprob-gap-growing"} > 0
    labels: { severity: warning }
    annotations:
      summary: "{{ $labels.run }}: logprob-gap-growing from step {{ $value }}"
      description: "The engine and the trainer are drifting apart. Lower `lr`, or correct for it with `importance-cap`."
