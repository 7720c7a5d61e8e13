"""A real MinIO on loopback."""

import shutil
import subprocess
import urllib.request
from contextlib import suppress

import boto3

from tests.support import need, wait_for
from tests.support.broker import free_port
from tests.support.servers import AWS_VARIABLES

_USER, _PASSWORD = AWS_VARIABLES["AWS_ACCESS_KEY_ID"], AWS_VARIABLES["AWS_SECRET_ACCESS_KEY"]


class Minio:
    def __init__(self, folder):
        self._program = shutil.which("minio")
        need(self._program, "MinIO")
        self._folder, self._address = folder, f"127.0.0.1:{free_port()}"
        self.url = f"http://{self._address}"
        self.client = boto3.client(
            "s3",
            "us-east-1",
            endpoint_url=self.url,
            aws_access_key_id=_USER,
            aws_secret_access_key=_PASSWORD,
        )

    def start(self):
        variables = {"MINIO_ROOT_USER": _USER, "MINIO_ROOT_PASSWORD": _PASSWORD}
        variables |= {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off", "HOME": str(self._folder)}
        command = [self._program, "server", "--quiet", "--address", self._address]
        with (self._folder / "minio.log").open("ab") as log:
            self._process = subprocess.Popen(
                [*command, self._folder / "data"], env=variables, stdout=log, stderr=log
            )
        wait_for(self._is_ready, "MinIO")
        return self

    def kill(self):
        self._process.kill()
        self._process.wait()

    def put(self, bucket, key, data):
        """Returns the pointer."""
        self.client.put_object(Bucket=bucket, Key=key, Body=data)
        return f"s3://{bucket}/{key}"

    def _is_ready(self):
        assert self._process.poll() is None, (self._folder / "minio.log").read_text()
        with suppress(OSError), urllib.request.urlopen(f"{self.url}/minio/health/cluster"):
            return True
