import pytest
from notebook_kernel import Kernel


@pytest.fixture(scope="package")
def shared_kernel(tmp_path_factory):
    kernel = Kernel(tmp_path_factory.mktemp("kernel"))
    yield kernel
    kernel.close()


@pytest.fixture
def kernel(shared_kernel):
    """A kernel with three idle ranks, and no other job."""
    shared_kernel.text("for _job in distdebug.launcher.session.open_jobs[:]: _job.close()")
    assert "Ready: 3 ranks on gloo" in shared_kernel.text("%distdebug start -n 3 --backend gloo")
    shared_kernel.text("%%ranks\nimport time, torch, torch.distributed as dist\nrank = dist.get_rank()")
    return shared_kernel
