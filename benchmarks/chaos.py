"""2,000 streams while the fleet is killed, frozen and restarted: python -m benchmarks.chaos"""

from harness.chaos import run_chaos

outcomes, havoc, resumes = run_chaos(streams=2000, clients=40)
print(f"streams: {dict(outcomes)}\ndone to the fleet: {dict(havoc)}\nstreams moved: {resumes:.0f}")
raise SystemExit(outcomes.keys() != {"whole"})
