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

  - alert: RollcallLogprobGapGrowing
    expr: |
      avg_over_time(rollcall_train_rollout_logprob_abs_diff[5m])
        > clamp_min(2 * quantile_over_time(0.1, rollcall_train_rollout_logprob_abs_diff[12h]), 0.05)
    for: 5m
    labels: { severity: warning }
    annotations:
      summary: "The log-prob gap of {{ $labels.run }} has grown to {{ $value | humanize }}."
      description: The engine and the trainer have drifted apart, as with stale weights or a stale prefix cache.

  - alert: RollcallTargetDown
    expr: up{job="rollcall"} == 0 or rollcall_engine_up == 0
    for: 5m
    labels: { severity: warning }
    annotations:
      summary: "{{ $labels.instance }} of {{ $labels.run }} does not answer."
      description: Its node is down or out of reach, or the process hangs. See `rollcall status`.
