version: 1
keys:
- name: ann
  sha256: 499cf8fc108430ff534ce91c45e7797f9c87411f464d8ecd5dfeaa2c3710a929
  tokens: 99999/day
- name: bob
  sha256: 19ab9b5f4215c1317fd1e22306dd13f1056e5aa4dfc0aabcfb00594440671315
  models:
  - other
- name: hasty
  sha256: d200204652fb527bcaaa92d858a2f2fd1ab343a1e202b2a7e9c9ff13d7138785
  requests: 1/day
- name: wordy
  sha256: 12469fc0a7fccb48481a6af470ea331174617debecc26aa32c10addf79dcfead
  tokens: 10/day
- name: admin
  sha256: 22366a44ac195da3783b8a523eb414c5f2a48ce47357dfc60dd9009a924b3432
  admin: true
  expires: 2999-01-01 00:00:00+00:00
- name: monitor
  sha256: ad1be7934ee833470d221891fdbcea20dfce2bdda8c2675d5e6fe99d09133a06
  monitor: true
