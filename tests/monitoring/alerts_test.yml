# For `promtool test rules`. Each case has a job that must alert, and jobs that come close and must not.
rule_files: [../../deploy/monitoring/alerts.yml]
evaluation_interval: 1m
tests:
- interval: 1m
  input_series:
  - { series: 'rollcall_train_rl_kernel_fallbacks_total{run="falls"}', values: 0 0 2 2 }
  - { series: 'rollcall_train_rl_kernel_fallbacks_total{run="fine"}', values: 0 0 0 0 }
  promql_expr_test:
  - { eval_time: 1m, expr: ALERTS, exp_samples: [] }
  - eval_time: 3m
    expr: count by (alertname, run) (ALERTS{alertstate="firing"})
    exp_samples: [{ labels: '{alertname="RollcallKernelFallback", run="falls"}', value: 1 }]

- interval: 1m
  input_series:
  - { series: 'rollcall_last_step_timestamp_seconds{run="stuck"}', values: 0+60x10 600x70 }
  - { series: 'rollcall_perf_step_seconds{run="stuck"}', values: 60x80 }
  - { series: 'rollcall_last_step_timestamp_seconds{run="slow"}', values: 0x29 1800x29 3600x29 }
  - { series: 'rollcall_perf_step_seconds{run="slow"}', values: 1800x80 }
  - { series: 'rollcall_start_timestamp_seconds{run="slow"}', values: 0x80 }
  - { series: 'rollcall_start_timestamp_seconds{run="never-steps"}', values: 0x80 }
  promql_expr_test:
  - { eval_time: 19m, expr: ALERTS, exp_samples: [] }
  - eval_time: 25m
    expr: count by (alertname, run) (ALERTS{alertstate="firing"})
    exp_samples: [{ labels: '{alertname="RollcallStalled", run="stuck"}', value: 1 }]
  - eval_time: 70m
    expr: count by (run) (ALERTS{alertstate="firing"})
    exp_samples: [{ labels: '{run="stuck"}', value: 1 }, { labels: '{run="never-steps"}', value: 1 }]

- interval: 1m
  input_series:
  - { series: 'rollcall_symptom_first_step{run="drifts", symptom="logprob-gap-growing"}', values: 0 0 41 41 }
  - { series: 'rollcall_symptom_first_step{run="drifts", symptom="no-updates"}', values: 0 0 0 0 }
  - { series: 'rollcall_symptom_first_step{run="recovers", symptom="no-updates"}', values: 0 9 9 0 }
  promql_expr_test:
  - eval_time: 3m
    expr: count by (alertname, run) (ALERTS{alertstate="firing"})
    exp_samples: [{ labels: '{alertname="RollcallLogprobGapGrowing", run="drifts"}', value: 1 }]

- interval: 1m
  input_series:
  - { series: 'up{job="rollcall", run="dead"}', values: 1 0x10 }
  - { series: 'up{job="rollcall", run="blip"}', values: 1x5 0 1x5 }
  - { series: 'rollcall_engine_up{job="rollcall", run="hung-engine"}', values: 1 0x10 }
  promql_expr_test:
  - eval_time: 8m
    expr: count by (run) (ALERTS{alertname="RollcallTargetDown", alertstate="firing"})
    exp_samples: [{ labels: '{run="dead"}', value: 1 }, { labels: '{run="hung-engine"}', value: 1 }]
