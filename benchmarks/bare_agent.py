"""The yardstick for a worker: Faust, decoding each record and forwarding one small one."""

import base64
import io
import sys

import faust
import orjson
import soundfile

broker, name, topic, folder = sys.argv[1:]
app = faust.App(
    name,
    broker=f"kafka://{broker}",
    datadir=folder,
    web_enabled=False,
    value_serializer="raw",
    topic_allow_declare=False,
    topic_disable_leader=True,
    producer_linger=0.02,
    producer_max_batch_size=256 * 2**10,
    broker_commit_interval=1.0,
)
output = app.topic(f"{name}-out")


@app.agent(app.topic(topic))
async def decode(stream):
    async for value in stream:
        query = orjson.loads(value)
        samples, _ = soundfile.read(io.BytesIO(base64.b64decode(query["audio"])), dtype="float32")
        await output.send(value=orjson.dumps({"id": query["id"], "samples": len(samples)}))


faust.Worker(app, loglevel="ERROR", quiet=True).execute_from_commandline()
