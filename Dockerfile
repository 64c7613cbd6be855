# A glibc image, since the agent loads the host's NVIDIA library.
FROM python:3.11-slim
COPY . /tmp/nodevet
RUN apt-get update && apt-get install -y --no-install-recommends tini \
    && pip install --no-cache-dir --upgrade pip \
    && pip install --no-cache-dir '/tmp/nodevet[all]' \
    && rm -r /tmp/nodevet /var/lib/apt/lists/*
# As process 1, the agent would not reap what its scripts leave behind.
ENTRYPOINT ["tini", "-s", "--", "nodevet"]
CMD ["serve"]
