"""Imports, the environment, threads and forks, each in a process of its own."""

import os
import subprocess
import sys
import textwrap

import pytest

import surefoot


def python(code, **variables):
    inherited = {name: it for name, it in os.environ.items() if not name.startswith("SUREFOOT_")}
    command = [sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(command, env=inherited | variables, capture_output=True, timeout=300)
    return (done.stdout + done.stderr).decode().strip().splitlines()[-1]


def test_the_package_needs_numpy_alone():
    code = "import sys, surefoot; print({'torch', 'scipy'} & set(sys.modules))"
    assert python(code) == "set()"


def test_torchs_submodules_can_be_imported_from():
    code = """
        from surefoot.torch.lr_scheduler import StepLR
        from surefoot.torch.swa_utils import SWALR
        print(StepLR.__module__, SWALR.__module__)
    """
    assert python(code) == "torch.optim.lr_scheduler torch.optim.swa_utils"


def test_the_environment_chooses_the_path_and_the_threads():
    code = """
        import surefoot
        surefoot._native.suggest_num_threads(5)
        print(surefoot.info()["isa"], surefoot.info()["threads"], sorted(surefoot.info()))
    """
    found = python(code, SUREFOOT_ISA="scalar", SUREFOOT_NUM_THREADS="3")
    assert found == "scalar 3 ['cuda', 'isa', 'threads']"
    assert python(code, SUREFOOT_ISA="mmx").startswith("ValueError: SUREFOOT_ISA")


@pytest.mark.parametrize(
    ("count", "error"), [(0, ValueError), (-1, ValueError), (10**6, ValueError), ("2", TypeError)]
)
def test_a_bad_thread_count(count, error):
    with pytest.raises(error, match="thread count"):
        surefoot.set_num_threads(count)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_threads_follow_torch_until_chosen_and_survive_a_fork():
    code = """
        import os, signal, torch, surefoot, surefoot.torch as optim

        weight = torch.nn.Parameter(torch.zeros(1 << 20))
        weight.grad = torch.ones(1 << 20)
        optimizer = optim.SGD([weight], lr=1, guard=surefoot.Guard(None))

        def step():
            optimizer.step()
            return surefoot.info()["threads"]

        def steps_seen_by_a_child():
            if os.fork() == 0:
                signal.alarm(60)
                step()
                os._exit(int(-weight.detach().numpy().max()))
            return os.waitstatus_to_exitcode(os.wait()[1])

        torch.set_num_threads(3)
        followed = step(), steps_seen_by_a_child()
        surefoot.set_num_threads(4)
        print(followed, (step(), steps_seen_by_a_child()))
    """
    assert python(code, PYTHONWARNINGS="ignore") == "(3, 2) (4, 3)"
