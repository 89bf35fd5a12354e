- id: rollcall-check
  name: rollcall check
  description: Checks the staged master configs, changelog, images and scripts against HEAD.
  entry: rollcall check
  language: python
  pass_filenames: false
  always_run: true  # a deleted file, or one that the policy watches, matters too
  verbose: true  # show warnings
  stages: [pre-commit, pre-merge-commit, manual]
  minimum_pre_commit_version: "3.2.0"
