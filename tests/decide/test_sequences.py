"""After any sequence of commands on one folder, every output names one row and one threshold."""

import html
import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

from helpers.graded import write_model

BUDGETS = (
    "p50<=1s",
    "recall>=0.7",
    "precision>=0.85",
    "AP>=20",
    "recall[class=red]>=0.6,p95<=1s",
    "recall>=0.5,precision>=0.7",
)
GOALS = ("f1", "recall>=0.8", "precision>=0.9")
KINDS = ("search", "sweep", "add", "retrain", "export", "compare")


class Session:
    """A user who works in the folder `s`, and checks what each command said."""

    def __init__(self, cli, graded, seed):
        self.cli = cli
        self.rng = np.random.default_rng(seed)
        self.flags = [word for name, value in graded.items() for word in (f"--{name}", value)]
        self.models = []

    def choose(self, items):
        return items[self.rng.integers(len(items))]

    def new_model(self, path):
        return write_model(path, self.rng.uniform(0, 5), self.rng.uniform(0.6, 1))

    def start(self, command):
        self.models = [self.new_model("a.onnx")]
        budget = ("--budget", self.choose(BUDGETS)) if command == "search" else ()
        return self.cli(command, "--detector", "a.onnx", *self.flags, *budget, "--out", "s")

    def search(self):
        budget = self.choose(BUDGETS)
        return self.cli("search", "--add-to", "s", "--precision", "fp32", "--budget", budget)

    def sweep(self):
        per_class = ["--per-class"] * int(self.rng.integers(2))
        self.cli("sweep", "s", "--method", "greedy", "--goal", self.choose(GOALS), *per_class)
        return self.cli("pick", "s")

    def add(self):
        self.models.append(self.new_model(f"m{len(self.models)}.onnx"))
        return self.cli("run", "--add-to", self.chosen(), "--detector", self.models[-1])

    def retrain(self):
        place = self.chosen()
        self.new_model(self.decision()["row"]["weights"])
        return self.cli("run", "--add-to", place)

    def export(self):
        outcome = self.cli("export", "s", "--budget", self.choose(BUDGETS), "--out", "bundle-dir")
        self.assert_holds_the_decision(Path("bundle-dir"), outcome)
        return self.cli("pick", "s")

    def compare(self):
        shutil.rmtree("before", ignore_errors=True)
        shutil.copytree("s", "before")
        outcome = self.cli("compare", "before", "s", "--max-ap-drop", 0.5, "--json")
        decision = self.decision()
        pairs = json.loads(outcome.out)["pairs"]
        [pair] = [pair for pair in pairs if pair["rows"][1] == decision["row"]["row"]]
        assert (outcome.code, pair["thresholds"][1]) == (0, decision["threshold"])
        return self.cli("pick", "s")

    def decision(self):
        return json.loads(self.cli("pick", "s", "--json").out)

    def chosen(self):
        return f"s:{self.decision()['row']['row']}"

    def assert_holds_the_decision(self, folder, outcome):
        assert outcome.code == 0, outcome.text
        decision = self.decision()
        bundle = json.loads((folder / "bundle.json").read_text())
        assert bundle["threshold"] == decision["threshold"]
        assert bundle["terms"] == decision["terms"]
        assert [bundle["measured"][name] for name in ("AP", "p50_ms")] == [
            decision["row"][name] for name in ("AP", "p50_ms")
        ]
        [command] = commands_in(outcome.out)
        assert self.cli(*command).code == 0
        shutil.rmtree(folder)

    def check(self, outcome):
        assert outcome.code == 0, outcome.text
        decision = self.decision()
        page = html.unescape(re.sub(r"</?span>", "", Path("s/report.html").read_text()))
        for text in (outcome.text, Path("s/results.md").read_text(), page):
            assert re.search(r"Ship row (\d+)", text)[1] == str(decision["row"]["row"])
            threshold = re.search(r"Score threshold ([\d.]+\d)", text)[1]
            assert threshold == f"{decision['threshold']['score']:.3f}"
        [command] = commands_in(outcome.out)
        self.assert_holds_the_decision(Path(command[-1]), self.cli(*command))


def commands_in(output):
    lines = [line.strip() for line in output.splitlines()]
    return [shlex.split(line)[1:] for line in lines if re.match("detbench (export|predict) ", line)]


@pytest.mark.parametrize(("seed", "first"), [(0, "search"), (1, "run")])
def test_every_output_names_the_row_and_threshold_that_ship(cli, graded, seed, first):
    session = Session(cli, graded, seed)
    session.check(session.start(first))
    for kind in session.rng.permutation(KINDS):
        session.check(getattr(session, kind)())
