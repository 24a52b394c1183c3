# From the repository's root:
#   docker build -f docs/deploy/Dockerfile -t stardb .
#   docker run -e STARDB_PASSWORD=... -p 7827:7827 -v stardb:/data stardb
# The console and the metrics stay on the container's loopback unless it has a certificate, as in compose.yaml.
FROM rust:1.95-bookworm AS build
RUN apt-get update && apt-get install --yes --no-install-recommends npm
COPY . /source
RUN cargo install --locked --path /source/server --root /usr/local

FROM debian:bookworm-slim
RUN useradd --system --uid 7827 stardb && install --directory --owner stardb /data
COPY --from=build /usr/local/bin/stardb /usr/local/bin/
USER stardb
ENV STARDB_DATA_DIR=/data STARDB_LISTEN=0.0.0.0:7827
VOLUME /data
EXPOSE 7827 7828 7829
ENTRYPOINT ["stardb"]
CMD ["serve"]
