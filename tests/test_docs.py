"""The manual's ```python blocks run, page by page, in a folder made by `abcdnn init`."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from coffea_abcdnn import Config
from coffea_abcdnn.config.execution import Execution
from coffea_abcdnn.config.features import DerivedObservable, Feature, Figures, Fit
from coffea_abcdnn.config.samples import Sample
from coffea_abcdnn.config.systematics import Systematic
from coffea_abcdnn.config.validation import UnblindPart, ValidationSettings
from coffea_abcdnn.examples import copy_examples
from coffea_abcdnn.methods.abcdnn.method import Abcdnn

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]}


def blocks(page, language):
    """Each block's first line number and text."""
    text = PAGES[page].read_text()
    matches = re.finditer(rf"^```{language}\n(.*?)^```$", text, re.M | re.S)
    return [(text.count("\n", 0, match.start(1)), match[1]) for match in matches]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_python_examples_run(page, tmp_path):
    copy_examples(tmp_path)
    script = ""
    for line, text in blocks(page, "python"):
        script += "\n" * (line - script.count("\n")) + text  # A traceback then gives the page's line numbers.
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_tutorial_runs_to_a_limit_plot(tmp_path):
    copy_examples(tmp_path)
    cells = json.loads((ROOT / "docs/tutorial.ipynb").read_text())["cells"]
    script = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "limits.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "yaml")])
def test_yaml_examples_are_valid(page):
    """A fragment is checked as part of a whole config."""
    samples = {"data": "data.root", "mc": {"files": "mc.root", "role": "simulation"}}
    whole = {"samples": samples, "luminosity": 1, "regions": {"nj": [7, 8, 9], "nb": [2, 3]}, "features": ["ht"]}
    for _, text in blocks(page, "yaml"):
        fragment = yaml.safe_load(text)
        if "samples" in fragment:
            fragment["samples"] = {"data": "data.root"} | fragment["samples"]
        base = {key: value for key, value in whole.items() if key != "luminosity" or "eras" not in fragment}
        assert Config.load(base | fragment).model_fields_set >= fragment.keys()


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", PAGES[page].read_text())
    assert [target for target in targets if not (PAGES[page].parent / target).exists()] == []


def test_the_reference_has_every_key():
    text = PAGES["config.md"].read_text()
    sections = (Config, Sample, Systematic, Feature, DerivedObservable, Fit, Figures, ValidationSettings, UnblindPart)
    sections += (Execution, Abcdnn)
    keys = [field.alias or name for section in sections for name, field in section.model_fields.items()]
    assert [key for key in keys if f"`{key}`" not in text] == []
