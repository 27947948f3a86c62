# gepard-train for NVIDIA GPUs. This image has never been built: docs/studio.md says what has been checked instead.
# From the project's folder: docker build -f scripts/Dockerfile -t gepard-train .

# PyPI's torch brings its own CUDA libraries, and the NVIDIA Container Toolkit brings the driver.
FROM python:3.11-slim-bookworm

# The compiler stays in the image, since torch.compile needs one at run time. Debian drops old versions of a package,
# so a pin would break the build.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends build-essential \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/gepard-train
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY conf conf
COPY data data
COPY recipes recipes
COPY gepard_train gepard_train
ARG EXTRAS=nemo,eval,serve,studio,tensorboard
RUN pip install --no-cache-dir -c constraints.txt ".[${EXTRAS}]" torch==2.13.0

# Runs and downloaded models go into the folder that is mounted at /work. torch asks for the user's name, which an id
# from `docker run --user` does not have.
ENV HOME=/work USER=gepard NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
RUN install -d -m 1777 /work
WORKDIR /work
USER 1000:1000

ENTRYPOINT ["gepard-train"]
CMD ["doctor"]
