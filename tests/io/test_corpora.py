import hashlib
import http.server
import threading
from pathlib import Path

import pytest

from structeg import InputError
from structeg.io import sources


def test_the_checksums_are_those_of_the_published_files(data):
    for name, corpus in sources.CORPORA.items():
        for split, (_, digest) in corpus.files.items():
            assert hashlib.sha256(Path(sources.locate(f"{name}:{split}")[0]).read_bytes()).hexdigest() == digest


def test_a_download_is_checked_cached_and_credited(tmp_path, monkeypatch, caplog):
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"a O\n")

    files = {"train": ("good", hashlib.sha256(b"a O\n").hexdigest()), "dev": ("bad", "0" * 64)}
    monkeypatch.setitem(
        sources.CORPORA, "toy", sources.NamedCorpus("A toy corpus", "CC0", "repository/commit", "txt", files, {})
    )
    monkeypatch.delenv("STRUCTEG_DATA", raising=False)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr("pooch.os_cache", lambda name: tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server, caplog.at_level("INFO", "structeg"):
        monkeypatch.setattr(sources, "ADDRESS", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            assert [Path(sources.locate("toy:train")[0]).read_text() for _ in range(2)] == ["a O\n"] * 2
            with pytest.raises(InputError, match="checksum is wrong"):
                sources.locate("toy:dev")
        finally:
            server.shutdown()
    assert asked == ["/repository/commit/good", "/repository/commit/bad"]
    assert "A toy corpus; licence CC0" in caplog.text
