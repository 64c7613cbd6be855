# A glibc image, since the agent loads the host's NVIDIA library.
FROM python:3.11-slim
COPY . /tmp/nodevet
RUN pip install --no-cache-dir --upgrade pip \
    && pip install --no-cache-dir '/tmp/nodevet[kubernetes]' \
    && rm -r /tmp/nodevet
ENTRYPOINT ["nodevet"]
CMD ["serve"]
