"""The manual's commands run, its links lead somewhere, and it names every flag of torchrun's."""

import re
import subprocess

import pytest

from harness import PYTHON_BIN, ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    text = (ROOT / f"docs/{page}.md").read_text()
    return re.findall(rf"```{language}\n(.*?)```", text, re.S)


@pytest.mark.parametrize("page", ["torchrun", "slurm", "ssh", "preload", "debugging"])
def test_commands(rankrun, cluster, page):
    cluster.set_names("login", {f"gpu0{n}": cluster.address(f"n{n}") for n in (1, 2, 3)})
    rankrun.write("train.py", "print('trained')")
    assert blocks(page, "sh")
    for block in blocks(page, "sh"):
        runner = ["sbatch", "--wait"] if "#SBATCH" in block else ["bash", "-e"]
        rankrun.spawn(*runner, rankrun.write("example.sh", block), on="login").wait()
        assert rankrun.log(1)


@pytest.mark.parametrize("page", ["faults", "preload"])
def test_job_files(rankrun, page):
    rankrun.write("train.py", "print('step 1')")
    tables = blocks(page, "yml")
    env = {"RANKRUN_SIGNATURES": rankrun.write("site.yaml", tables[0]) if tables else None}
    assert blocks(page, "yaml")
    for block in blocks(page, "yaml"):
        assert "step 1" in rankrun("run", rankrun.write("job.yaml", block), env=env).out


def test_the_job_files_with_roles_pass_the_checks(rankrun):
    for name in ("serve.py", "train.py", "driver.py"):
        rankrun.write(name, "")
    for block in blocks("roles", "yaml"):
        assert "0 warnings" in rankrun("check", rankrun.write("job.yaml", block)).out


def test_every_flag_of_torchrun_is_described():
    shown = subprocess.run([PYTHON_BIN / "torchrun", "-h"], capture_output=True, text=True).stdout
    flags = {flag.replace("_", "-") for flag in re.findall(r"(?:^  |, )(--[\w-]+)", shown, re.M)}
    page = (ROOT / "docs/torchrun.md").read_text()
    assert {flag for flag in flags if f"`{flag}`" not in page} == {"--help"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            slugs = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert anchor in slugs, f"{file}#{anchor}"
