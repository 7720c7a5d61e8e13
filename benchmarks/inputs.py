"""Each way that a query can arrive, against JSON with the audio in it."""

import base64
import os
import time
from contextlib import ExitStack, closing

import orjson
from google.protobuf import descriptor_pb2, message_factory

from benchmarks import clips, kafka
from benchmarks.measure import Row, command
from dejavox.audio.wav import to_wav
from tests.integration.registry import Registry
from tests.support.minio import Minio
from tests.support.servers import AWS_VARIABLES, serving

_SLOW_STORE_S = 0.1
_AVRO = {
    "type": "record",
    "name": "Query",
    "fields": [{"name": "audio", "type": "bytes"}, {"name": "speaker", "type": "string"}],
}


def inputs(scratch, scale):
    """Each kind is a backlog for a new worker. Pointers go through `scan` too."""
    audio = [to_wav(x) for x in clips.speech(int(2_000 * scale))]
    with ExitStack() as stack:
        new, least = stack.enter_context(kafka.cluster(scratch)), None
        for name, settings, values in _kinds(scratch, audio, stack):
            variables = {f"DEJAVOX_{key.upper()}": str(value) for key, value in settings.items()}
            variables |= AWS_VARIABLES
            kafka.produce(deployment := new(), values)
            worker, rate, cpu = kafka.drain(deployment, len(values), **variables)
            assert worker.metric("dejavox_records_total", outcome="rejected") == 0
            worker.stop()
            least = least or rate
            detail = f"{rate:.0f} a second; {cpu:.2f} ms of CPU each"
            yield Row(f"One worker, {name}", rate / least, "x the rate of JSON", detail=detail)
            if "envelope" not in settings:
                seconds = [_scan(scratch, some, variables) for some in (values[:1], values)]
                rate = len(values) / (seconds[1] - seconds[0])
                yield Row(f"scan, {name}", rate, "a second")


def _scan(scratch, values, variables):
    (scratch / "queries.jsonl").write_bytes(b"\n".join(values))
    return command("scan", scratch / "queries.jsonl", **variables)[0]


def _kinds(scratch, audio, stack):
    """A name, the settings, and the records."""

    def records(encode):
        return [encode(n, f"customer-{n % (len(audio) // 5)}") for n in range(len(audio))]

    def as_json(text_of):
        return records(lambda n, who: orjson.dumps({"audio": text_of(n), "speaker": who}))

    yield "JSON", {}, as_json(lambda n: base64.b64encode(audio[n]).decode())

    registry = stack.enter_context(closing(Registry()))
    prefix = registry.encode(_AVRO, {"audio": b"", "speaker": ""})[:5]
    avro = records(lambda n, who: registry.encode(_AVRO, {"audio": audio[n], "speaker": who}))
    yield "Avro", registry.settings, [prefix + value[5:] for value in avro]

    file = descriptor_pb2.FileDescriptorProto(name="query.proto", syntax="proto3")
    fields = file.message_type.add(name="Query").field
    fields.add(name="audio", number=1, type="TYPE_BYTES")
    fields.add(name="speaker", number=2, type="TYPE_STRING")
    query, text = message_factory.GetMessages([file])["Query"], file.SerializeToString()
    prefix = registry.register(base64.b64encode(text).decode(), schemaType="PROTOBUF")[0] + b"\0"
    values = records(lambda n, who: prefix + query(audio=audio[n], speaker=who).SerializeToString())
    yield "Protobuf", registry.settings | {"envelope": "protobuf"}, values

    (folder := scratch / "audio").mkdir()
    for n, data in enumerate(audio):
        (folder / f"{n}.wav").write_bytes(data)
    yield "pointers to a folder", {"audio_prefixes": folder}, as_json(lambda n: f"{folder}/{n}.wav")

    os.environ.update(AWS_VARIABLES)
    minio = Minio(scratch).start()
    stack.callback(minio.kill)
    minio.client.create_bucket(Bucket="calls")
    values = as_json(lambda n: minio.put("calls", str(n), audio[n]))
    yield "pointers to MinIO", {"audio_prefixes": "s3://calls", "s3_endpoint": minio.url}, values

    def slowly(request):
        time.sleep(_SLOW_STORE_S)
        request.reply(200, audio[int(request.path.rpartition("/")[2])])

    settings = {"audio_prefixes": "s3://calls", "s3_endpoint": stack.enter_context(serving(slowly))}
    yield f"pointers to a store that takes {1000 * _SLOW_STORE_S:.0f} ms", settings, values
