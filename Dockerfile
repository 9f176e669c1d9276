# One image for every role. TORCH names a build of PyTorch: cpu, or a CUDA one such as cu130.
# A CUDA build brings its own libraries, and needs only the host's driver.
FROM python:3.14-slim-bookworm AS build
ARG TORCH=cpu
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
RUN python -m venv /opt/fedcxr \
    && /opt/fedcxr/bin/pip install --index-url "https://download.pytorch.org/whl/${TORCH}" torch torchvision
COPY . /source
RUN /opt/fedcxr/bin/pip install /source

FROM python:3.14-slim-bookworm
# A new volume takes its owner from the folder that it is mounted on, so every such folder is made here.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends nginx-light \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --home-dir /tmp --shell /usr/sbin/nologin fedcxr \
    && install -d -o fedcxr -g fedcxr -m 700 \
        /server /server/proxy /runs /cache /site /data /audits \
        /demo /demo/north /demo/north-data /demo/south /demo/south-data /demo/west /demo/west-data
COPY --from=build /opt/fedcxr /opt/fedcxr
ENV PATH=/opt/fedcxr/bin:/usr/local/bin:/usr/sbin:/usr/bin:/bin \
    HOME=/tmp HF_HOME=/cache FEDCXR_SERVER=/server PYTHONUNBUFFERED=1
USER 10001:10001
WORKDIR /tmp
ENTRYPOINT ["fedcxr"]
CMD ["--help"]
