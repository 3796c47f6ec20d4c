version: 1
keys:
- name: ann
  sha256: d9cb268508980063d6cc4ca5c7a8804b05ea1993e55ad7cdff81bca00ad0e393
  tokens: 99999/day
- name: bob
  sha256: b8440cd51572fd8ce429702edeb663cd0a13e5b26ffde08e50580526d430f3a0
  models:
  - other
- name: hasty
  sha256: 7201dad4c2d0d7fe953fb50036672b3906716338fd3b4e208db4e2e06043f569
  requests: 1/day
- name: wordy
  sha256: 1d32a968a9cca973a5bed3ba1c6c996449df30684455811dcebe9c981910c101
  tokens: 10/day
