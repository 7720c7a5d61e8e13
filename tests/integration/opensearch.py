"""One OpenSearch node on loopback, from the conda environment that `.ci/tools` makes."""

import os
import shutil
import subprocess
import tempfile
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import orjson

from tests.support import need, wait_for
from tests.support.broker import free_port

_NOBODY = 65534


@contextmanager
def opensearch():
    """Gives a function that makes a request. As root, which it refuses, a copy runs as nobody."""
    need(shutil.which("opensearch"), "OpenSearch")
    environment = Path(shutil.which("opensearch")).parents[1]
    need((environment / "libexec/opensearch").is_dir(), "OpenSearch from conda-forge")
    with tempfile.TemporaryDirectory() as name:
        folder, port = Path(name), free_port()
        folder.chmod(0o755)
        home, work = folder / "libexec/opensearch", folder / "work"
        for part in ("lib", "libexec"):
            shutil.copytree(environment / part, folder / part, symlinks=True, copy_function=_link)
        shutil.copytree(home / "config", work)
        (home / "plugins").mkdir(exist_ok=True)
        options = ["-Xms400m", "-Xmx400m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"]
        options += ["-javaagent:agent/opensearch-agent.jar", f"-Djava.io.tmpdir={work}"]
        (work / "jvm.options").write_text("\n".join(options))
        settings = {
            "discovery.type": "single-node",
            "network.host": "127.0.0.1",
            "http.port": port,
            "transport.port": free_port(),
            "path.data": f"{work}/data",
            "path.logs": f"{work}/logs",
            "cluster.routing.allocation.disk.threshold_enabled": False,
        }
        (work / "opensearch.yml").write_bytes(orjson.dumps(settings))
        user = {"user": _NOBODY, "group": _NOBODY} if os.geteuid() == 0 else {}
        for path in [work, *work.rglob("*")] if user else ():
            shutil.chown(path, **user)
        variables = {
            "PATH": os.defpath,
            "OPENSEARCH_JAVA_HOME": folder / "lib/jvm",
            "OPENSEARCH_PATH_CONF": work,
            "OPENSEARCH_TMPDIR": work,
        }
        with (folder / "log").open("wb") as log:
            process = subprocess.Popen(
                home / "bin/opensearch", cwd=work, env=variables, stdout=log, stderr=log, **user
            )

        def request(method, path, body=None):
            url, headers = f"http://127.0.0.1:{port}{path}", {"Content-Type": "application/json"}
            data = orjson.dumps(body) if isinstance(body, dict) else body
            asked = urllib.request.Request(url, data, headers, method=method)
            with urllib.request.urlopen(asked, timeout=120) as answer:
                return orjson.loads(answer.read())

        def answers():
            assert process.poll() is None, (folder / "log").read_text()[-3000:]
            with suppress(OSError):
                return request("GET", "/_cluster/health?wait_for_status=yellow")

        try:
            wait_for(answers, "OpenSearch", timeout=240)
            yield request
        finally:
            process.kill()
            process.wait()


def _link(source, target):
    try:
        os.link(source, target)
    except OSError:  # Another file system.
        shutil.copy2(source, target)
