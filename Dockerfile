ARG RUST_IMAGE=rust:1.95.0-slim-bookworm
ARG RUNTIME_IMAGE=debian:12.12-slim

FROM ${RUST_IMAGE} AS build
WORKDIR /src
COPY . .
RUN cargo install --locked --path . --root /out && strip /out/bin/walrelay

FROM ${RUNTIME_IMAGE}
RUN useradd --uid 7432 --user-group --no-create-home --home-dir /var/lib/walrelay walrelay \
    && install -d -m 700 -o walrelay -g walrelay /var/lib/walrelay
# For an archive behind HTTPS.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /out/bin/walrelay /usr/local/bin/walrelay
USER 7432:7432
WORKDIR /var/lib/walrelay
VOLUME /var/lib/walrelay
ENV WALRELAY_DATA_DIR=/var/lib/walrelay/data \
    WALRELAY_LISTEN=0.0.0.0:7432 \
    WALRELAY_METRICS_LISTEN=0.0.0.0:9432
EXPOSE 7432 9432
# The image has no HTTP client, and bash can do without one.
HEALTHCHECK --interval=5s --timeout=3s --start-period=60s CMD ["bash", "-c", \
    "exec 3<>/dev/tcp/127.0.0.1/${WALRELAY_METRICS_LISTEN##*:} && printf 'GET /readyz HTTP/1.0\\r\\n\\r\\n' >&3 && grep -q '^HTTP/1.. 200' <&3"]
ENTRYPOINT ["walrelay"]
CMD ["serve"]
