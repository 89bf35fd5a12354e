# For sites that prefer to bake the overlay into the image. Rollcall's own code is still mounted at run time.
#
#   docker build --build-arg BASE=vllm/vllm-openai:v0.26.0 --tag REGISTRY/NAME:TAG images
#
# Push it to a registry that configs/policy.yaml allows, name it in the entry, and then empty the project's
# images/overlay-requirements.txt, so that nothing is installed again.
ARG BASE=vllm/vllm-openai:v0.26.0
FROM ${BASE}
# Some systems let only bubblewrap make the sandbox of the `python-tests` reward.
RUN apt-get update && apt-get install -y --no-install-recommends bubblewrap && rm -rf /var/lib/apt/lists/*
# With a BASE of 0.36, pass --build-arg LOCK=overlay-vllm-0.36.txt.
ARG LOCK=overlay-requirements.txt
COPY ${LOCK} /opt/rollcall/overlay-requirements.txt
RUN python3 -m pip install --no-deps --require-hashes --no-cache-dir \
    --target /opt/rollcall/site-packages -r /opt/rollcall/overlay-requirements.txt
ENV PYTHONPATH=/opt/rollcall/site-packages${PYTHONPATH:+:$PYTHONPATH}
