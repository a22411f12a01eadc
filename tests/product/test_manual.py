"""The manual's links and flags."""

import re
import shlex

import pytest

from tests.engine.running import REPOSITORY
from tests.product.manual import PAGES, README, commands

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.fixture(scope="module")
def serve_parser():
    from vllm.entrypoints.cli.serve import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    return make_arg_parser(FlexibleArgumentParser())


@each_page
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


@each_page
def test_the_files_that_it_names_exist(page):
    named = re.findall(r"(?<![\w/])(?:benchmarks|examples|tests|tools)/[a-z_/]+\.(?:py|txt)", page.read_text())
    assert [name for name in named if not (REPOSITORY / name).exists()] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES if page != README and f"{page.name})" not in README.read_text()] == []


def test_vllm_takes_every_serve_command(serve_parser):
    lines = [line.partition("vllm serve ")[2] for page in PAGES for line in commands(page) if "vllm serve " in line]
    assert len(lines) > 10
    for line in lines:
        serve_parser.parse_args(shlex.split(line))


def test_vllm_takes_the_flags_that_replace_llama_cpps(serve_parser):
    table = (REPOSITORY / "docs" / "migrating.md").read_text().partition("| `llama-server` |")[2]
    quoted = (text for row in table.splitlines()[2:] for text in row.split("|")[2].split("`")[1::2])
    flags = [text for text in quoted if text.startswith("--") and " " in text]
    assert len(flags) > 10
    for each in flags:
        serve_parser.parse_args(["model.gguf", *shlex.split(each)])
