import json
import shutil
from pathlib import Path

import detbench


def test_planted_errors_come_first_with_their_kinds_and_nothing_is_edited(
    cli, finished_run, painted
):
    file = Path(shutil.copytree(painted, "data"), "labels.json")
    labels = json.loads(file.read_text())
    first_of = {row["image_id"]: row for row in labels["annotations"]}
    missing, misnamed, misplaced = first_of[3], first_of[7], first_of[11]
    labels["annotations"].remove(missing)
    misnamed["category_id"] = (misnamed["category_id"] + 1) % 3
    misplaced["bbox"][0] += misplaced["bbox"][2] * 0.4
    file.write_text(text := json.dumps(labels))

    printed = json.loads(cli("inspect", "data", "--run", finished_run, "--json").out)
    first, rest = printed["suspect_labels"][:3], printed["suspect_labels"][3:]
    assert {s["kind"]: s["image_id"] for s in first} == {
        "missing": 3,
        "misnamed": 7,
        "misplaced": 11,
    }
    assert [s["bbox"] for s in first if s["kind"] == "misnamed"] == [misnamed["bbox"]]
    assert {s["detectors"] for s in first} == {2}
    assert max((s["score"] for s in rest), default=0) < first[-1]["score"] / 2
    assert "misnamed" in cli("inspect", "data", "--run", finished_run).text
    assert file.read_text() == text

    found = finished_run / "rows/1/predictions.parquet"
    run = detbench.run(detector=f"predictions={found}", data="data", out="again")
    assert (run.folder / "report.html").read_text().count('<image id="crop-') == 3
