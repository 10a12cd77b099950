"""A library is a library however it was installed, and the user's own project is not one."""

import json

import pytest

from distdebug.recording import sources
from distdebug.recording.sources import SourceFiles


@pytest.fixture
def install(workspace, monkeypatch):
    """Makes a project in the workspace, and installs it as `pip install -e` would."""
    site = workspace / "site"
    site.mkdir()
    monkeypatch.syspath_prepend(site)

    def editable(folder):
        project = workspace / folder
        project.mkdir(parents=True, exist_ok=True)
        (info := site / f"{project.name}-1.0.dist-info").mkdir()
        (info / "direct_url.json").write_text(json.dumps({"url": project.as_uri(), "dir_info": {"editable": True}}))
        sources._editable_projects.cache_clear()
        return project

    yield editable
    sources._editable_projects.cache_clear()


def test_an_editable_library_is_not_the_users_code(install, workspace):
    library = install("clones/my lib")
    frame = SourceFiles(str(workspace / "job")).frame(f"{library}/src/lib/sync.py", 3, "sync")
    assert (frame.user, frame.file) == (False, "lib/sync.py")


def test_the_project_that_holds_the_job_is_the_users_although_it_is_editable(install, workspace):
    project = install("project")
    assert SourceFiles(str(project / "notebooks")).is_users(f"{project}/net/model.py")
    elsewhere = SourceFiles(str(workspace / "job"))
    elsewhere.claim(f"{project}/train.py")
    assert elsewhere.is_users(f"{project}/net/model.py")


def test_a_venv_inside_an_editable_project_is_not_editable(install, workspace):
    project, files = install("project"), SourceFiles(str(workspace / "job"))
    assert files.is_editable(f"{project}/net/model.py")
    assert not files.is_editable(f"{project}/.venv/lib/python3.11/site-packages/timm/layers.py")


def test_a_package_in_the_jobs_repository_is_the_users_but_a_submodule_is_not(install, workspace):
    own, vendored = install("repo/packages/net"), install("repo/third_party/lib")
    (workspace / "repo/.git").mkdir()
    (vendored / ".git").touch()
    files = SourceFiles(str(workspace / "repo/scripts"))
    assert (files.is_users(f"{own}/model.py"), files.is_users(f"{vendored}/sync.py")) == (True, False)


def test_another_machines_clone_of_torch_is_known_by_its_frames():
    positions = [("/src/train.py", 1, "main"), ("/src/pytorch/torch/distributed/c10d_logger.py", 2, "wrapper")]
    positions.append(("/src/pytorch/torch/distributed/distributed_c10d.py", 3, "barrier"))
    stack = SourceFiles("/src", local=False).stack(positions)
    assert [(frame.file, frame.user) for frame in stack] == [
        ("train.py", True),
        ("torch/distributed/c10d_logger.py", False),
        ("torch/distributed/distributed_c10d.py", False),
    ]


def test_a_folder_of_the_users_may_be_called_torch():
    assert SourceFiles("/home/me").is_users("/home/me/torch/train.py")


def test_a_package_is_a_library_wherever_pip_put_it(workspace):
    (info := workspace / "deps/lib-1.0.dist-info").mkdir(parents=True)
    (info / "RECORD").write_text("lib/sync.py,sha256=x,1\nsingle.py,sha256=x,1\n")
    files = SourceFiles(str(workspace))
    frames = [files.frame(f"{workspace}/deps/{name}", 1, "f") for name in ("lib/sync.py", "single.py", "mine.py")]
    assert [(it.file, it.user) for it in frames] == [
        ("lib/sync.py", False),
        ("single.py", False),
        ("deps/mine.py", True),
    ]


def test_marked_paths_are_libraries_except_for_the_script_itself(workspace, monkeypatch):
    monkeypatch.setenv(sources.LIBRARIES, "vendor:util.py")
    files = SourceFiles(str(workspace))
    files.claim(f"{workspace}/vendor/example.py")
    names = ("vendor/core.py", "util.py", "vendor/example.py", "vendors/net.py")
    assert [files.is_users(f"{workspace}/{name}") for name in names] == [False, False, True, True]


def test_our_frames_are_left_out_of_a_stack_that_another_installation_printed():
    files = (
        "/nfs/distdebug/distdebug/probes/base.py",
        "/nfs/distdebug/train.py",
        "/nfs/distdebug/distdebug/__main__.py",
    )
    fault = "".join(f'  File "{file}", line 3 in f\n' for file in files)
    assert [frame.file for frame in SourceFiles("/nfs/distdebug", local=False).parse_fault(fault)] == ["train.py"]
