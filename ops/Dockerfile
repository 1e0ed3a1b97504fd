# Three targets: api, worker and gpu-worker. The first has no torch, and also runs the chores and the
# workers that attach to another engine. From the repository's root:
#
#   docker build --file ops/Dockerfile --target api --tag tokenmill-api .

# The version that constraints.txt was resolved for.
FROM python:3.11-slim-bookworm AS python
ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore PIP_DISABLE_PIP_VERSION_CHECK=1


# Apart from the wheel, so that a change to the source does not install torch again.
FROM python AS lists
WORKDIR /source
COPY pyproject.toml ./
COPY ops/requirements.py ops/
COPY constraints.txt /lists/
RUN python ops/requirements.py api > /lists/api.txt \
 && python ops/requirements.py worker > /lists/worker.txt \
 && python ops/requirements.py gpu-worker > /lists/gpu-worker.txt


FROM python AS wheel
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheel /source


FROM python AS base
# As process 1, a worker that is still loading its model would ignore SIGTERM.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends tini \
 && rm -rf /var/lib/apt/lists/*
RUN useradd --uid 10001 --user-group --home-dir /cache --no-create-home tokenmill \
 && install --directory --owner tokenmill --group tokenmill /cache /data
COPY --from=lists /lists /lists
ENV HF_HOME=/cache/huggingface \
    NUMBA_CACHE_DIR=/cache/numba \
    TRITON_CACHE_DIR=/cache/triton \
    PYTHONUNBUFFERED=1
ENTRYPOINT ["tini", "--", "tokenmill"]


FROM base AS api
RUN pip install --requirement /lists/api.txt --constraint /lists/constraints.txt
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-deps /wheel/*.whl
ENV TOKENMILL_DATA_DIR=/data
USER 10001:10001
EXPOSE 8000
CMD ["api", "--host=0.0.0.0"]


FROM base AS worker
# An index of torch's CPU builds. The default build brings several GB of CUDA libraries.
ARG TORCH_INDEX_URL
RUN if [ -n "$TORCH_INDEX_URL" ]; then \
      pip install --no-deps --index-url "$TORCH_INDEX_URL" --constraint /lists/constraints.txt torch; \
    fi
RUN pip install --requirement /lists/worker.txt --constraint /lists/constraints.txt
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-deps /wheel/*.whl
USER 10001:10001
EXPOSE 9100
CMD ["worker", "--device=cpu", "--metrics-port=9100"]


# torch's wheels carry the CUDA libraries, and the container runtime mounts the driver.
FROM base AS gpu-worker
# Triton compiles its launchers in C at run time.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends gcc libc6-dev \
 && rm -rf /var/lib/apt/lists/*
# An index of torch's builds for another CUDA. It lacks the pinned versions of other packages, so
# torch's dependencies, CUDA's libraries among them, come with the next step. Any pins of those
# libraries are for the default build, which pip would go back to unless this one is pinned.
ARG GPU_TORCH_INDEX_URL
RUN if [ -n "$GPU_TORCH_INDEX_URL" ]; then \
      pip install --no-deps --index-url "$GPU_TORCH_INDEX_URL" --constraint /lists/constraints.txt torch \
      && sed -i -E '/^(cuda-|nvidia-|torch==)/d' /lists/constraints.txt \
      && pip freeze | grep '^torch==' >> /lists/constraints.txt; \
    fi
RUN pip install --requirement /lists/gpu-worker.txt --constraint /lists/constraints.txt
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-deps /wheel/*.whl
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, and adds it to no search path. Triton reads LD_LIBRARY_PATH too.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PATH=$PATH:/usr/local/nvidia/bin
USER 10001:10001
EXPOSE 9100
CMD ["worker", "--device=cuda", "--metrics-port=9100"]
