"""The wakeup socket, and the resolution of lazy imports."""

import sys
from contextlib import closing
from importlib import import_module

import pytest

from hil_controller.runtime.node_process import WakeupSocket, resolve_lazy_imports
from support.open_files import hold_open_files


@pytest.mark.parametrize("open_file_count", [0, 1100])
def test_wait_returns_on_wakeup_and_on_timeout(open_file_count):
    with hold_open_files(open_file_count), closing(WakeupSocket()) as wakeup_socket:
        wakeup_socket.send_wakeup()
        wakeup_socket.wait([], None)
        wakeup_socket.wait([], 0.001)


def test_lazy_imports_are_resolved_recursively_except_setup_only_imports(tmp_path, monkeypatch):
    sources = {
        "root": "lazy import lazy_case_missing\nlazy from lazy_case_direct import VALUE\n"
        "lazy import lazy_case_setup\nSETUP_ONLY_IMPORTS = ('lazy_case_setup',)",
        "direct": "lazy import lazy_case_indirect\nVALUE = 1",
        "indirect": "",
        "setup": "",
    }
    for name, source in sources.items():
        (tmp_path / f"lazy_case_{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)

    def list_loaded_modules():
        return {name for name in sources if f"lazy_case_{name}" in sys.modules}

    import_module("lazy_case_root")
    assert list_loaded_modules() == {"root"}
    resolve_lazy_imports(("lazy_case_",))
    assert list_loaded_modules() == {"root", "direct", "indirect"}
