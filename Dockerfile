FROM python:3.11-slim AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY src src
COPY schemas schemas
COPY streams streams
COPY agents agents
RUN python -m venv /opt/dejavox \
    && /opt/dejavox/bin/pip install --no-cache-dir --constraint constraints.txt .

FROM python:3.11-slim
COPY --from=build /opt/dejavox /opt/dejavox
RUN useradd --uid 10001 --create-home dejavox \
    && install --directory --owner dejavox --mode 700 /var/lib/dejavox
ENV PATH=/opt/dejavox/bin:$PATH \
    NUMBA_CACHE_DIR=/home/dejavox/numba \
    DEJAVOX_STATE=/var/lib/dejavox
USER 10001
# Fills the compile cache, and fails the build if detection does not work.
RUN dejavox demo
ENTRYPOINT ["dejavox"]
CMD ["run"]
