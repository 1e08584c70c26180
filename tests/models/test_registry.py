import os
import re
import subprocess
import sys
from pathlib import Path

import detbench
from helpers.scenes import COLOUR_PLUGIN, DETBENCH

REPOSITORY = Path(__file__).parents[2]
PIP = [
    sys.executable,
    "-m",
    "pip",
    "install",
    "--quiet",
    "--no-deps",
    "--no-index",
    "--no-build-isolation",
]


def test_a_new_plugin_installs_passes_its_test_and_runs_beside_a_broken_one(cli, painted, tmp_path):
    for name in ("my-detector", "broken"):
        assert cli("plugin", "new", name).code == 0
    Path("broken/detbench_broken.py").write_text("import not_there")
    subprocess.run([*PIP, "--target", "site", "./my-detector", "./broken"], check=True)
    installed = {
        "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")},
        "capture_output": True,
        "text": True,
    }
    subprocess.run([sys.executable, "-m", "pytest", "my-detector"], check=True, **installed)
    subprocess.run(
        [DETBENCH, "run", "--detector", "my-detector", "--data", painted, "--out", "run"],
        check=True,
        **installed,
    )
    assert detbench.read_results("run")["AP50"][0] > 0.1
    listing = subprocess.run([DETBENCH, "list"], check=True, **installed)
    assert "my-detector" in listing.stdout
    assert re.search("detbench_broken is broken.*not_there", listing.stderr)
    assert (
        Path("my-detector/detbench_my_detector.py").read_text()
        in (REPOSITORY / "docs/plugins.md").read_text()
    )


def test_a_name_offered_twice_is_refused(cli):
    Path("twin.py").write_text(COLOUR_PLUGIN.read_text())
    outcome = cli("plugin", "check", "plain", "--plugin", COLOUR_PLUGIN, "--plugin", "twin.py")
    assert (outcome.code, "both offer" in outcome.err) == (2, True)


def test_listing_imports_no_framework():
    script = (
        "import sys, detbench.commands.list_and_fetch as c; c.list_command(); print(*sys.modules)"
    )
    imported = (
        subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()[-1].split()
    )
    assert {"torch", "transformers", "ultralytics", "openvino", "onnxruntime"}.isdisjoint(imported)


def test_the_wheel_runs_outside_the_checkout(painted, tmp_path):
    subprocess.run([*PIP, "--target", "site", REPOSITORY], check=True)
    script = "import detbench.commands.main as m; assert m.__file__.startswith(SITE); m.main()"
    script = script.replace("SITE", repr(str(tmp_path)))
    arguments = [
        "run",
        "--plugin",
        COLOUR_PLUGIN,
        "--detector",
        "colours",
        "--data",
        painted,
        "--out",
        "run",
    ]
    # With no compiled kernels in the fresh copy, plain Python is the quicker way through.
    settings = {"PYTHONPATH": str(tmp_path / "site"), "NUMBA_DISABLE_JIT": "1"}
    subprocess.run(
        [sys.executable, "-c", script, *arguments, "--limit", "2"],
        check=True,
        env=os.environ | settings,
    )
    shipped = {path.name for path in Path("site").rglob("*")}
    assert {"sample.json", "py.typed", "my_detector.py.in", "report.js", "__init__.pyi"} <= shipped
