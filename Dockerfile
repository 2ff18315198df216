FROM python:3.12-slim

COPY . /src
# A new volume at /storage takes that folder's owner, so the image's user can write to it.
RUN pip install --no-cache-dir "/src[all]" && useradd --uid 10001 sluicegate \
    && install -d -o 10001 -m 700 /storage

USER 10001
ENV PYTHONUNBUFFERED=1
# Mount sluicegate.toml here, with any Python modules that it names.
WORKDIR /app
# The port of `serve`.
EXPOSE 8240
ENTRYPOINT ["sluicegate"]
CMD ["worker"]
