import pytest

from hil_controller.storage.csv_log import parser, read_log
from hil_controller.storage.log_format import LogFormat


@pytest.fixture(params=[parser.BLOCK_CHARACTERS, 700], ids=["one block", "many blocks"])
def read_content(request, tmp_path, monkeypatch):
    """A function that reads the channels q and u from a log given as bytes, text or a list of lines."""
    monkeypatch.setattr(parser, "BLOCK_CHARACTERS", request.param)

    def read_content(content, **options):
        path = tmp_path / "log.csv"
        content = "".join(f"{line}\n" for line in content) if isinstance(content, list) else content
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_log(path, {"q": "q", "u": "u"}, LogFormat(**options))

    return read_content
