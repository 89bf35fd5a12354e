registries: ["127.0.0.1:43367"]
severities: { truncated-sampling: blocking }
