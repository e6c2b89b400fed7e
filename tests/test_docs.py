"""The manual's commands run, its links lead somewhere, and it names every flag of torchrun's."""

import os
import re
import shutil
import subprocess

import pytest

from harness import PYTHON_BIN, ROOT, dev_tool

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


@pytest.mark.parametrize("page", ["hangs", "restarts", "time-limits", "preload"])
def test_job_files(rankrun, page):
    rankrun.write("train.py", "print('step 1')")
    env = {"RANKRUN_SIGNATURES": rankrun.write("site.yaml", blocks("faults", "yml")[0])}
    assert blocks(page, "yaml")
    for block in blocks(page, "yaml"):
        assert "step 1" in rankrun("run", rankrun.write("job.yaml", block), env=env).out


def test_the_job_files_with_roles_pass_the_checks(rankrun):
    for name in ("serve.py", "train.py", "driver.py"):
        rankrun.write(name, "")
    for block in blocks("roles", "yaml") + blocks("reinforcement-learning", "yaml"):
        assert "0 warnings" in rankrun("check", rankrun.write("job.yaml", block)).out


def test_the_tutorial(rankrun, cluster):
    shutil.copy(ROOT / "examples/tutorial/train.py", rankrun.dir)
    rankrun.write("job.yaml", *blocks("tutorial", "yaml"))
    script = rankrun.write("tutorial.sh", "".join(blocks("tutorial", "sh")))
    said = rankrun.spawn("bash", "-e", script, on="login").wait().out
    cause = re.search(r"  cause: .*", (ROOT / "docs/tutorial.md").read_text())[0]
    assert cause in said and "exit status 1\n" in said
    assert rankrun.summary["recovery"]["resumed_from"] == "step-30.pt"
    assert "step 50/50" in rankrun.log(0) and (rankrun.run_dir / "report.html").exists()


def test_the_command_reference_is_the_generated_one(rankrun):
    def describe(*words):
        shown = rankrun(*words, "--help").out
        listed = re.search(r"^Commands:\n(.*?)\n\n", shown, re.M | re.S)
        assert not words or len(shown.splitlines()) <= 32, f"the help of {words} is too long"
        yield f"## {' '.join(['rankrun', *words])}\n\n```text\n{shown}```\n"
        for name in re.findall(r"^  (\w+)", listed[1], re.M) if listed else []:
            yield from describe(*words, name)

    page = ROOT / "docs/commands.md"
    generated = "\n".join(["# Commands\n\nThis page is generated from `--help`.\n", *describe()])
    if os.environ.get("UPDATE_DOCS"):
        page.write_text(generated)
    assert page.read_text() == generated, "run this test with UPDATE_DOCS=1"


def test_the_site_has_every_page_and_its_links_lead_somewhere():
    dev_tool("checks/bin/mdbook")
    subprocess.run([ROOT / "scripts/manual"], check=True)
    site = ROOT / "target/manual"
    assert "straggler" in next(site.glob("searchindex*.js")).read_text()
    for source in set(PAGES) - {ROOT / "README.md", ROOT / "docs/SUMMARY.md"}:
        page = site / source.relative_to(ROOT).with_suffix(".html")
        for file, anchor in re.findall(r'(?:href|src)="([^"#:]+)(?:#([^"]*))?"', page.read_text()):
            target = page.parent / file
            assert target.is_file(), f"{source.name}: {file}"
            assert not anchor or f'id="{anchor}"' in target.read_text(), f"{file}#{anchor}"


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
