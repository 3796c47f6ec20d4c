"""lm-evaluation-harness scores a task through Corral as it does with its own HF backend."""

import json
import sys

import pytest

from harness.processes import call
from tests.support.scripted import real_worker

pytestmark = [pytest.mark.slow, pytest.mark.full]

QUESTIONS = [
    {"stem": "Snow is", "choices": ["cold", "a kind of soup", "très chaud"], "answer": 0},
    {"stem": "A flamingo 🦩 is a", "choices": ["fish", "bird"], "answer": 1},
    {"stem": "Two and two make", "choices": ["22", "4", "four and a half"], "answer": 1},
    {"stem": "The capital of Japan is", "choices": ["Tokyo", "東京", "Oslo"], "answer": 0},
]

# In a process of its own, because the harness reads its environment on import.
EVALUATE = """
import json, sys
import lm_eval
from lm_eval.tasks import TaskManager

task, backends = json.loads(sys.argv[1])
options = {"task_manager": TaskManager(include_defaults=False), "bootstrap_iters": 0}
scores = [
    lm_eval.simple_evaluate(name, arguments, tasks=[dict(task)], **options)["samples"]["facts"]
    for name, arguments in backends
]
print(json.dumps([[r for sample in run for r in sample["filtered_resps"]] for run in scores]))
"""


def test_log_likelihoods_equal_those_of_its_hf_backend(tiny, tmp_path):
    (data := tmp_path / "facts.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    task = {
        "task": "facts",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "stem",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    with real_worker(tiny, name=str(tiny)) as api:
        backends = [
            ("local-completions", f"model={tiny},base_url={api.url}/v1/completions,batch_size=4"),
            ("hf", f"pretrained={tiny},dtype=float32,device=cpu"),
        ]
        offline = ["env", "HF_HUB_OFFLINE=1", "HF_UPDATE_DOWNLOAD_COUNTS=0"]
        output = call(*offline, sys.executable, "-c", EVALUATE, json.dumps([task, backends]))
    ours, theirs = json.loads(output.splitlines()[-1])
    assert len(ours) == sum(len(question["choices"]) for question in QUESTIONS)
    assert [score for score, _ in ours] == pytest.approx([score for score, _ in theirs], abs=1e-3)
    assert [greedy for _, greedy in ours] == [greedy for _, greedy in theirs]
