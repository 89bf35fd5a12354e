- config-keys: [tiny-*]
  description: [Add them]
  pr-link: https://example.org/pull/1
