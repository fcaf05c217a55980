FROM rust:1.95-slim-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --bin warrener

FROM debian:bookworm-slim
# For amqps, and for `warrener work --http`.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /source/target/release/warrener /usr/local/bin/warrener
USER 65534:65534
ENTRYPOINT ["warrener"]
CMD ["serve"]
