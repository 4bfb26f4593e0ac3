"""The manual builds, and its generated reference is complete."""

import html
import re
import subprocess
import sys

import pytest
import yaml
from support.paths import ROOT

import vlmprune
from vlmprune.apps.cli import COMMANDS, fill_parser
from vlmprune.apps.cli.arguments import Parser
from vlmprune.methods import METHODS


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "--strict", "-d", site], cwd=ROOT, check=True)
    return {x.stem: x.read_text() for x in site.glob("reference/*.html")}


def text_of(markup):
    return " ".join(html.unescape(re.sub("<.*?>", "", markup, flags=re.DOTALL)).split())


@pytest.mark.slow
def test_the_reference_has_every_public_name_option_and_flag(reference):
    both = reference["api"] + reference["methods"]
    assert [x for x in vlmprune.__all__ if f'id="vlmprune.{x}"' not in both] == []
    entries = {x.partition('"')[0]: text_of(x) for x in reference["methods"].split('<h3 id="vlmprune.')}
    for method in (x for x in METHODS.values() if x.is_builtin):
        assert [x for x in method().options() if f" {x} (" not in entries[method.__name__]] == [], method
    sections = {x.partition('"')[0]: text_of(x) for x in reference["commands"].split('<h2 id="')}
    for name in COMMANDS:
        flags = {flag for action in fill_parser(Parser(), name)._actions for flag in action.option_strings}
        assert [x for x in flags - {"-h", "--help"} if x not in sections[name]] == []


@pytest.mark.parametrize("page", ["README.md", "CONTRIBUTING.md"])
def test_the_pages_outside_the_site_link_to_files_that_exist(page):
    links = re.findall(r"\]\((?!https:)([^)#]+)", (ROOT / page).read_text())
    assert [x for x in links if not (ROOT / x).exists()] == []


def test_the_citation_names_this_version():
    assert yaml.safe_load((ROOT / "CITATION.cff").read_text())["version"] == vlmprune.__version__
