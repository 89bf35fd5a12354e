# yaml-language-server: $schema=schemas/policy.json
# What `rollcall check` and `rollcall submit` allow in this project.

# The prefixes that entries may use, such as [qwen3, smollm2]. Empty: any.
model-prefixes: []

# Public registries besides Docker Hub, nvcr.io, ghcr.io and quay.io.
registries: []

# Files whose growth each review reports.
watched-files: []

# Another severity for a rule: blocking, warning, info or off. For example {server-args: blocking}.
severities: {}
