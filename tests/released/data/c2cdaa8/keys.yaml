version: 1
keys:
- name: ann
  sha256: c1addc0260861f8e7e4303974c9c437c7c1b3826f2522e709ea2c9dcfb0fe147
  tokens: 99999/day
- name: bob
  sha256: d6d7265e11d561555b454dfa1db7b70e39e0cced9431fef07e268f323bfe153c
  models:
  - other
- name: hasty
  sha256: 67a8f23d060f6d6abb3ff5b312e4d6e67c07ff2d3f7874ecd6e45a74e8927a91
  requests: 1/day
- name: wordy
  sha256: b7a6053aaf0ff902ab55760ec403dc4db12eb822ffa81440329c5253a3b27cb7
  tokens: 10/day
