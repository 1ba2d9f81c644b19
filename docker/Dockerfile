# One image for the coordinator, the workers and the example trainer. From the repository's root:
#
#   docker build -f docker/Dockerfile -t dataloader .

# Any image whose python3 is 3.11 or later and has venv.
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
# Such as "tables,images".
ARG EXTRAS=""
# The image kernel is compiled here, so that the final image needs no compiler.
RUN if command -v apt-get; then \
        apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev python3-dev; \
    fi
RUN python3 -m venv /opt/dataloader
COPY . /source
RUN if command -v apt-get; then export DATALOADER_REQUIRE_KERNEL=1; fi; \
    /opt/dataloader/bin/pip install --no-cache-dir "/source${EXTRAS:+[$EXTRAS]}"

FROM ${BASE}
COPY --from=build /opt/dataloader /opt/dataloader
COPY configs /app/
COPY docker/trainer.py /app/
# A new volume at /keys takes this owner.
RUN install -d -o 10001 -g 10001 -m 700 /keys
ENV PATH=/opt/dataloader/bin:$PATH PYTHONUNBUFFERED=1 DATALOADER_KEY=/keys/dataloader.key
USER 10001:10001
# Workers find the pipeline's modules here.
WORKDIR /app
EXPOSE 5555 5556
ENTRYPOINT ["dataloader"]
CMD ["--help"]
