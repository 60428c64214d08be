# From the root of the checkout:  docker build -f jobs/cluster/Dockerfile -t cgnc:py3.14 .
# PyPI's torch brings its own CUDA libraries, so one image serves CPU and GPU nodes.
FROM python:3.14-slim
# KubeRay's probes call wget, and `ray up` calls rsync and ssh.
RUN apt-get update && apt-get install -y --no-install-recommends openssh-client procps rsync wget \
    && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml README.md LICENSE /src/
COPY cgnc /src/cgnc
COPY schemas /src/schemas
COPY pipeline /src/pipeline
COPY jobs /src/jobs
RUN pip install --no-cache-dir "/src[cluster]" "ray==2.61.0"
# Without the first, NVIDIA's container runtime shows a plain Python image no GPU. Kubernetes sets its own for GPU pods.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility RAY_USAGE_STATS_ENABLED=0
